// The only file that sees XGrammar.
#include "model/grammar/xgrammar.h"

#include <atomic>
#include <cerrno>
#include <cstring>
#include <iostream>
#include <string_view>
#include <xgrammar/xgrammar.h>

#include "model/grammar/budget.h"

struct lt_compiler {
    xgrammar::GrammarCompiler inner;
    std::atomic<int64_t> tag_bytes{0}; // since its cache was emptied
};

struct lt_matcher {
    xgrammar::GrammarMatcher inner;
    bool has_failed = false, is_over_budget = false; // after an exception, it is in no known state
};

namespace {

// The second holds up every stream.
constexpr int kCompileSeconds = 10, kTokenSeconds = 1;

// XGrammar writes warnings that quote a user's schema to std::cerr, which is the daemon's log. Nothing else uses it.
struct Silence : std::streambuf {
    std::streambuf *former = std::cerr.rdbuf(this);

    ~Silence() override { std::cerr.rdbuf(former); }
    int overflow(int) override { return 0; }
};

// XGrammar's messages open with a time, a place in its source and perhaps a failed condition.
std::string_view reason_in(std::string_view message) {
    for (std::string_view before : {".cc:", "Check failed: "})
        if (size_t at = message.find(before); at != message.npos)
            if (at = message.find(": ", at + before.size()); at != message.npos)
                message.remove_prefix(at + 2);
    return message.substr(0, message.find('\n'));
}

template <typename Work>
int guarded(lt_error *error, Work work) {
    try {
        work();
        return 0;
    } catch (const lt::OverBudget &over) {
        return over.of_time ? lt_fail(error, -EINVAL, "it takes more than %d s to compile", kCompileSeconds)
                            : lt_fail(error, -EINVAL, "it needs a table of more than %zu MiB",
                                      lt::Budget::kLargestTableBytes >> 20);
    } catch (const std::bad_alloc &) {
        return lt_fail(error, -ENOMEM, "out of memory");
    } catch (const std::exception &failure) {
        std::string_view reason = reason_in(failure.what());
        return lt_fail(error, -EINVAL, "%.*s", static_cast<int>(reason.size()), reason.data());
    } catch (...) {
        return lt_fail(error, -EINVAL, "XGrammar gave no reason");
    }
}

template <typename Work>
bool advance(lt_matcher *matcher, Work work) {
    if (matcher->has_failed)
        return false;
    try {
        lt::Budget budget(kTokenSeconds);
        work();
        budget.check(0); // it may have needed no new memory
    } catch (const lt::OverBudget &) {
        matcher->has_failed = matcher->is_over_budget = true;
    } catch (...) {
        matcher->has_failed = true;
    }
    return !matcher->has_failed;
}

} // namespace

int lt_compiler_new(const lt_string *tokens, int32_t vocab, const int32_t *stops, int32_t stop_count,
                    int64_t cache_bytes, lt_compiler **compiler, lt_error *error) {
    return guarded(error, [&] {
        static Silence silence;
        std::vector<std::string> texts;
        for (int32_t i = 0; i < vocab; i++)
            texts.emplace_back(tokens[i].data, tokens[i].data + tokens[i].size);
        xgrammar::TokenizerInfo info(texts, xgrammar::VocabType::RAW, vocab, std::vector(stops, stops + stop_count));
        // On the caller's thread alone, since an exception on another could not be caught here.
        *compiler = new lt_compiler{xgrammar::GrammarCompiler(info, 1, true, cache_bytes)};
    });
}

void lt_compiler_free(lt_compiler *compiler) {
    delete compiler;
}

int lt_matcher_new(lt_compiler *compiler, const char *tag, lt_matcher **matcher, lt_error *error) {
    return guarded(error, [&] {
        // The cache keeps each tag, even one that failed, and leaves them out of its count.
        if ((compiler->tag_bytes += std::strlen(tag)) > compiler->inner.CacheLimitBytes()) {
            compiler->tag_bytes = 0;
            compiler->inner.ClearCache();
        }
        lt::Budget budget(kCompileSeconds);
        *matcher = new lt_matcher{xgrammar::GrammarMatcher(compiler->inner.CompileStructuralTag(tag))};
    });
}

void lt_matcher_free(lt_matcher *matcher) {
    delete matcher;
}

bool lt_matcher_accept(lt_matcher *matcher, int32_t token) {
    bool is_allowed = false;
    return advance(matcher, [&] { is_allowed = matcher->inner.AcceptToken(token); }) && is_allowed;
}

bool lt_matcher_take_back(lt_matcher *matcher, int32_t tokens) {
    return advance(matcher, [&] { matcher->inner.Rollback(tokens); });
}

bool lt_matcher_fill(lt_matcher *matcher, uint32_t *mask, int32_t words) {
    int64_t shape = words;
    DLTensor tensor{mask, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &shape, nullptr, 0};
    return advance(matcher, [&] { matcher->inner.FillNextTokenBitmask(&tensor); });
}

bool lt_matcher_is_over_budget(const lt_matcher *matcher) {
    return matcher->is_over_budget;
}
