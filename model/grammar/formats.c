/* The patterns follow the RFCs that JSON Schema names. They leave out leap seconds and the year 0, which most parsers
 * refuse, and quoted local parts and address literals in e-mail addresses. */
#include "model/grammar/formats.h"

#include "model/grammar/regex.h"

#define HEX "[0-9a-fA-F]"

#define LEAP_YEAR "(\\d\\d(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00)"
#define MONTH_AND_DAY "((0[1-9]|1[0-2])-(0[1-9]|1\\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
#define DATE "(?!0000)(\\d{4}-" MONTH_AND_DAY "|" LEAP_YEAR "-02-29)"
#define HOUR_AND_MINUTE "([01]\\d|2[0-3]):[0-5]\\d"
#define TIME HOUR_AND_MINUTE ":[0-5]\\d(\\.\\d+)?(Z|[-+]" HOUR_AND_MINUTE ")"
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
#define ATOM "[\\w!#$%&'*+/=?^`{|}~-]+"

#define URI_CHARACTER(more) "([\\w.~!$&'()*+,;=" more "-]|%" HEX HEX ")"
#define AUTHORITY "(" URI_CHARACTER(":") "*@)?(\\[[0-9a-fA-F:.]+\\]|" URI_CHARACTER("") "*)(:\\d*)?"
#define PATH URI_CHARACTER(":@/") "*"
#define AFTER_SCHEME                                                                                                   \
    "(//" AUTHORITY "(/" PATH ")?|(?!//)" PATH ")(\\?" URI_CHARACTER(":@/?") "*)?(#" URI_CHARACTER(":@/?") "*)?"
#define SCHEME "[a-zA-Z][a-zA-Z0-9+.-]*:"
#define VARIABLE "\\w+(\\.\\w+)*(:[1-9]\\d{0,3}|\\*)?"
#define POINTER "(/([^~/]|~[01])*)*"

static const struct {
    const char *name, *pattern;
} formats[] = {
    {"date", DATE},
    {"time", TIME},
    {"date-time", DATE "T" TIME},
    {"duration", DURATION},
    {"ipv4", IPV4},
    {"ipv6", IPV6},
    {"hostname", LABEL "(\\." LABEL ")*"},
    {"email", ATOM "(\\." ATOM ")*@" LABEL "(\\." LABEL ")*"},
    {"uuid", HEX "{8}(-" HEX "{4}){3}-" HEX "{12}"},
    {"uri", SCHEME AFTER_SCHEME},
    {"uri-reference", "(" SCHEME "|(?![^/?#]*:))" AFTER_SCHEME},
    {"uri-template", "(" URI_CHARACTER(":@/?#\\[\\]") "|\\{[+#./;?&]?" VARIABLE "(," VARIABLE ")*\\})*"},
    {"json-pointer", POINTER},
    {"relative-json-pointer", "(0|[1-9]\\d*)(#|" POINTER ")"},
};

const lt_dfa *lt_strings_of_format(lt_builder *builder, lt_string name) {
    for (size_t i = 0; i < LT_COUNT(formats); i++)
        if (lt_string_equal(name, lt_string_of(formats[i].name)))
            return lt_regex_known(builder, lt_builder_print(builder, "^(%s)$", formats[i].pattern));
    return NULL;
}
