// The only file that sees XGrammar. Grammars are compiled lazily: the tokens that fit a position in a rule are found
// when a mask first needs them, and are then kept with the grammar.
#include "model/grammar/xgrammar.h"

#include <cerrno>
#include <iostream>
#include <list>
#include <mutex>
#include <set>
#include <string_view>
#include <xgrammar/xgrammar.h>

#include "model/grammar/budget.h"

namespace {

struct Grammar {
    xgrammar::CompiledGrammar compiled;
    std::shared_ptr<const std::vector<char>> notes;
};

} // namespace

struct lt_compiler {
    // An owner's grammars share an XGrammar compiler, which caches the tokens of rules that they have in common.
    struct Entry {
        std::string owner, key;
        std::shared_ptr<xgrammar::GrammarCompiler> compiler;
        Grammar grammar;
    };
    static constexpr size_t kMaxEntries = 256;

    const xgrammar::TokenizerInfo vocabulary;
    const int64_t cache_bytes;
    std::mutex lock{};
    std::list<Entry> cache{}; // the most recently used first

    // Returns the cached grammar. Without one, it sets `compiler` to the owner's, if the owner has one.
    std::optional<Grammar> find(std::string_view owner, std::string_view key,
                                std::shared_ptr<xgrammar::GrammarCompiler> &compiler) {
        std::lock_guard guard(lock);
        for (auto entry = cache.begin(); entry != cache.end(); ++entry) {
            if (entry->owner != owner)
                continue;
            compiler = entry->compiler;
            if (entry->key == key) {
                cache.splice(cache.begin(), cache, entry);
                return entry->grammar;
            }
        }
        return std::nullopt;
    }

    // Grammars grow with use, so all are measured anew.
    void add(Entry fresh) {
        std::lock_guard guard(lock);
        cache.push_front(std::move(fresh));
        std::set<const void *> counted;
        int64_t bytes = 0;
        auto entry = cache.begin();
        for (size_t kept = 0; entry != cache.end() && kept < kMaxEntries && bytes < cache_bytes; ++entry, ++kept) {
            bytes += entry->key.size() + entry->grammar.compiled.MemorySizeBytes();
            bytes += counted.insert(entry->compiler.get()).second ? entry->compiler->GetCacheSizeBytes() : 0;
        }
        cache.erase(entry, cache.end());
    }
};

struct lt_matcher {
    Grammar grammar;
    std::optional<xgrammar::GrammarMatcher> inner{}; // made at its first use
    int64_t held_bytes = 0;
    bool has_failed = false, is_over_budget = false; // after an exception, it is in no known state
};

namespace {

// The CPU time that compiling a grammar may take, and one call of a matcher.
constexpr int kCompileSeconds = 10, kTokenSeconds = 2;

// XGrammar writes warnings that quote a user's grammar to std::cerr, which is the daemon's log. Nothing else uses it.
struct Silence : std::streambuf {
    std::streambuf *former = std::cerr.rdbuf(this);

    ~Silence() override { std::cerr.rdbuf(former); }
    int overflow(int) override { return 0; }
};

template <typename Work>
int guarded(lt_error *error, Work work) {
    try {
        work();
        return 0;
    } catch (const lt::OverBudget &over) {
        return over.of_time ? lt_fail(error, -EINVAL, "it takes more than %d s to compile", kCompileSeconds)
                            : lt_fail(error, -EINVAL, "it needs more than %d MiB to compile",
                                      static_cast<int>(lt::Budget::kMaxBytes >> 20));
    } catch (const std::bad_alloc &) {
        return lt_fail(error, -ENOMEM, "out of memory");
    } catch (const std::exception &failure) {
        return lt_fail(error, -EIO, "XGrammar failed: %s", failure.what());
    } catch (...) {
        return lt_fail(error, -EIO, "XGrammar gave no reason");
    }
}

template <typename Work>
bool advance(lt_matcher *matcher, Work work) {
    if (matcher->has_failed)
        return false;
    try {
        lt::Budget budget(kTokenSeconds, matcher->held_bytes);
        if (!matcher->inner)
            matcher->inner.emplace(matcher->grammar.compiled);
        work();
        budget.check(0); // a call that allocates nothing has not been checked yet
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
        *compiler = new lt_compiler{info, cache_bytes};
    });
}

void lt_compiler_free(lt_compiler *compiler) {
    delete compiler;
}

int lt_matcher_new(lt_compiler *compiler, lt_string owner_bytes, lt_string key_bytes, const lt_grammar_source *source,
                   lt_matcher **matcher, lt_error *error) {
    *matcher = nullptr;
    int status = guarded(error, [&] {
        std::string_view owner(owner_bytes.data, owner_bytes.size), key(key_bytes.data, key_bytes.size);
        std::shared_ptr<xgrammar::GrammarCompiler> own;
        auto grammar = compiler->find(owner, key, own);
        if (!grammar && !source)
            return;
        if (!grammar) {
            // One thread, the caller's, since an exception on another could not be caught here.
            if (!own)
                own = std::make_shared<xgrammar::GrammarCompiler>(compiler->vocabulary, /*max_threads=*/1,
                                                                  /*cache_enabled=*/true, compiler->cache_bytes / 2,
                                                                  /*enable_dynamic_compilation=*/true);
            {
                int64_t held_bytes = 0;
                lt::Budget budget(kCompileSeconds, held_bytes);
                const lt_string notes = source->notes;
                grammar = Grammar{own->CompileGrammar(source->ebnf),
                                  std::make_shared<std::vector<char>>(notes.data, notes.data + notes.size)};
            }
            // Another thread may have compiled the same, and the tokens that masks find should be shared with it.
            if (auto earlier = compiler->find(owner, key, own))
                grammar = earlier;
            else
                compiler->add({std::string(owner), std::string(key), own, *grammar});
        }
        *matcher = new lt_matcher{*grammar};
    });
    return status < 0 || *matcher ? status : -ENOENT;
}

lt_matcher *lt_matcher_anew(const lt_matcher *matcher) {
    return new (std::nothrow) lt_matcher{matcher->grammar};
}

void lt_matcher_free(lt_matcher *matcher) {
    delete matcher;
}

lt_string lt_matcher_notes(const lt_matcher *matcher) {
    return {matcher->grammar.notes->data(), matcher->grammar.notes->size()};
}

bool lt_matcher_accept(lt_matcher *matcher, int32_t token) {
    bool is_allowed = false;
    return advance(matcher, [&] { is_allowed = matcher->inner->AcceptToken(token); }) && is_allowed;
}

bool lt_matcher_accept_bytes(lt_matcher *matcher, lt_string bytes) {
    bool is_allowed = false;
    return advance(matcher, [&] { is_allowed = matcher->inner->AcceptString({bytes.data, bytes.size}); }) && is_allowed;
}

bool lt_matcher_take_back(lt_matcher *matcher, int32_t steps) {
    return advance(matcher, [&] { matcher->inner->Rollback(steps); });
}

bool lt_matcher_fill(lt_matcher *matcher, uint32_t *mask, int32_t words) {
    int64_t shape = words;
    DLTensor tensor{mask, {kDLCPU, 0}, 1, xgrammar::GetBitmaskDLType(), &shape, nullptr, 0};
    return advance(matcher, [&] { matcher->inner->FillNextTokenBitmask(&tensor); });
}

bool lt_matcher_is_over_budget(const lt_matcher *matcher) {
    return matcher->is_over_budget;
}
