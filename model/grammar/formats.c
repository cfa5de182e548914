/* The patterns follow the RFCs that JSON Schema names. They leave out leap seconds and the year 0, which most parsers
 * refuse, and quoted local parts and address literals in e-mail addresses. */
#include "model/grammar/formats.h"

#include "base/integer.h"

#define HEX "[0-9a-fA-F]"

#define LEAP_YEAR "(\\d\\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(?!0000)(\\d{4}-" MONTH_AND_DAY "|" LEAP_YEAR "-02-29)"
#define HOUR_AND_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define SECONDS ":[0-5]\\d(\\.\\d+)?"
#define OFFSET "(Z|[-+]" HOUR_AND_MINUTE ")"
#define TIME HOUR_AND_MINUTE SECONDS OFFSET
/* Zod gives RFC 3339's names to ISO 8601's wider forms too, with a pattern that says which one it wants. */
#define ISO_TIME HOUR_AND_MINUTE "(" SECONDS ")?" OFFSET "?"
#define DURATION "P(\\d+W|(?!$)(\\d+Y)?(\\d+M)?(\\d+D)?(T(?!$)(\\d+H)?(\\d+M)?(\\d+S)?)?)"

#define OCTET "(25[0-5]|2[0-4]\\d|1\\d\\d|[1-9]?\\d)"
#define IPV4 OCTET "(\\." OCTET "){3}"
#define GROUP HEX "{1,4}"
#define GROUPS(count) "(" GROUP ":){" count "}"
#define UP_TO(more) "(" GROUP "(:" GROUP "){0," more "})?::"
#define IPV6                                                                                                           \
    "(" GROUPS("6") "|::" GROUPS("5") "|" UP_TO("0") GROUPS("4") "|" UP_TO("1") GROUPS("3") "|" UP_TO("2")             \
        GROUPS("2") "|" UP_TO("3") GROUPS("1") "|" UP_TO("4") ")(" GROUP ":" GROUP "|" IPV4 ")|" UP_TO("5") GROUP      \
        "|" UP_TO("6")
#define LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]*[a-zA-Z0-9])?"
#define SHORT_LABEL "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"

#define URI_CHARACTER(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY "(" URI_CHARACTER(":") "*@)?(\\[[0-9a-fA-F:.]+\\]|" URI_CHARACTER("") "*)(:\\d*)?"
#define PATH URI_CHARACTER(":@/") "*"
#define AFTER_SCHEME                                                                                                   \
    "(//" AUTHORITY "(/" PATH ")?|(?!//)" PATH ")(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define SCHEME "[a-zA-Z][a-zA-Z0-9+.-]*:"
#define VARIABLE "\\w+(\\.\\w+)*(:[1-9]\\d{0,3}|\\*)?"
#define POINTER "(/([^~/]|~[01])*)*"

/* Pydantic names a UUID's version in its format. */
#define UUID(version) HEX "{8}-" HEX "{4}-" version HEX "{3}-[89abAB]" HEX "{3}-" HEX "{12}"

#define WHOLE(pattern) "^(" pattern ")$"

static const lt_string_format formats[] = {
    {"date", .pattern = WHOLE(DATE)},
    {"time", .pattern = WHOLE(TIME), WHOLE(ISO_TIME)},
    {"date-time", .pattern = WHOLE(DATE "T" TIME), WHOLE(DATE "T" ISO_TIME)},
    {"duration", .pattern = WHOLE(DURATION)},
    {"ipv4", .pattern = WHOLE(IPV4)},
    {"ipv6", .pattern = WHOLE(IPV6)},
    {"hostname", .pattern = WHOLE(SHORT_LABEL "(\\." SHORT_LABEL ")*"), .max_length = 253},
    {"email", .pattern = WHOLE(ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")*")},
    {"uuid", .pattern = WHOLE(HEX "{8}(-" HEX "{4}){3}-" HEX "{12}")},
    {"uuid1", .pattern = WHOLE(UUID("1"))},
    {"uuid3", .pattern = WHOLE(UUID("3"))},
    {"uuid4", .pattern = WHOLE(UUID("4"))},
    {"uuid5", .pattern = WHOLE(UUID("5"))},
    {"uuid6", .pattern = WHOLE(UUID("6"))},
    {"uuid7", .pattern = WHOLE(UUID("7"))},
    {"uuid8", .pattern = WHOLE(UUID("8"))},
    {"uri", .pattern = WHOLE(SCHEME AFTER_SCHEME)},
    {"uri-reference", .pattern = WHOLE("(" SCHEME "|(?![^/?#]*:))" AFTER_SCHEME)},
    {"uri-template",
     .pattern = WHOLE("(" URI_CHARACTER(":@/?#\\[\\]") "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*")},
    {"json-pointer", .pattern = WHOLE(POINTER)},
    {"relative-json-pointer", .pattern = WHOLE("(0|[1-9]\\d*)(#|" POINTER ")")},
};

const lt_string_format *lt_string_format_named(lt_string name) {
    for (size_t i = 0; i < LT_COUNT(formats); i++)
        if (lt_string_equal(name, lt_string_of(formats[i].name)))
            return &formats[i];
    return NULL;
}
