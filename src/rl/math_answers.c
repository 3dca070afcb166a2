#include "rl/math_answers.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "rl/formula.h"

/* A group of braces, of which the content is captured. It recurses into its own group. */
#define BRACED "\\s*\\{((?:[^{}]++|\\{(?-1)\\})*+)\\}"

const char *boxed_answer(Arena *arena, const char *text) {
    const char *open = text_after_last(text, "\\boxed");
    if (!open || *open != '{') return NULL;
    int64_t depth = 0;
    for (const char *c = open; *c; c++) {
        depth += (*c == '{') - (*c == '}');
        if (depth == 0) return arena_strndup(arena, open + 1, (size_t)(c - open - 1));
    }
    return NULL;
}

/* The first normal form is LaTeX still, in one spelling. */
static const Rewrite to_standard_latex[] = {
    {"^\\\\text\\{\\s*(.+?)\\s*\\}$", "$1"},
    {"\n|\\\\!", ""},
    {"\\\\\\\\", "\\"},
    {"[td]frac", "frac"},
    {"\\\\left|\\\\right|\\^\\{\\\\circ\\}|\\^\\\\circ|\\\\[$%]", ""},
    {"\\\\text\\{ .*", ""},
    {"(^|[ {])\\.", "${1}0."},
    {"^[^=]{0,2}=([^=]*)$", "$1"},
    {"\\\\sqrt([^{])", "\\sqrt{$1}"},
    {" ", ""},
    {"\\\\frac([^{])([^{])", "\\frac{$1}{$2}"},
    {"\\\\frac([^{])\\{", "\\frac{$1}{"},
    {"^0\\.5$", "1/2"},
    {"^(0|-?[1-9][0-9]*)/(0|-?[1-9][0-9]*)$", "\\frac{$1}{$2}"},
};

static const Rewrite without_units[] = {
    {"^\\\\text\\{(.+?)\\}$", "$1"},
    {"\\\\?[$%]", ""},
    {" (?:or|and) ", " , "},
    {"million", "*10^6"},
    {"billion", "*10^9"},
    {"trillion", "*10^12"},
    {"(?:degree|cm|(?:centi)?meter|mile|second|minute|hour|day|week|month|year|foot|feet|inch|yard)"
     "(?:es)?s? *(?:\\^[0-9]+)?",
     ""},
    {"\\^ *\\\\circ|,\\\\! *", ""},
};

/* One level of nesting. A fraction loses its grouping, as it does in miles. */
static const Rewrite unnest_latex[] = {
    {"\\\\[td]?frac(?:" BRACED "|\\s*([^{\\\\]))(?:" BRACED "|\\s*([^{\\\\]))", " $1$2/$3$4"},
    {"\\\\sqrt(?:\\[[^]]*\\])?(?:" BRACED "|\\s*(\\\\[a-zA-Z]+|[^{\\\\]))", "sqrt($1$2)"},
};

static const Rewrite to_plain_text[] = {
    {"\\\\(?:left|right|text(?:bf|it|rm)?|math(?:bf|it|rm)|mbox|displaystyle|q?quad)(?![a-zA-Z])|\\\\[!()[\\]]", ""},
    {"\\\\[ ,;:\\\\]", " "},
    {"\\\\(?:cdot|times)(?![a-zA-Z])", "*"},
    {"\\\\infty", "inf"},
    {"\\\\cup", "U"},
    {"\\\\([lg]e)q(?![a-zA-Z])", "$1"},
    {"\\\\", ""},
    {"- +", "-"},
    {"([0-9]) +([0-9])", "$1+$2"}, /* a mixed number */
    {"[ {}]", ""},
};

static const Rewrite without_thousands[] = {{"(?<=[0-9]),(?=[0-9]{3}(?![0-9]))", ""}};

/* The digits of the integer that `text` is, or is very near; else NULL. */
static const char *as_integer(Patterns *patterns, const char *text) {
    static const Rewrite to_digits[] = {{"^\\+?(-?)0*(?=[0-9])|\\.0*$", "$1"}, {"^-0$", "0"}};
    text = REWRITE(patterns, without_thousands, text);
    if (pattern_find(patterns, "^[-+]?[0-9]+(?:\\.0*)?$", text)) return REWRITE(patterns, to_digits, text);
    if (!pattern_find(patterns, "^[-+]?(?:[0-9]+\\.?[0-9]*|\\.[0-9]+)(?:e[-+]?[0-9]+)?$", text)) return NULL;
    const double value = strtod(text, NULL);
    return fabs(value - round(value)) <= 1e-7 ? arena_printf(patterns->arena, "%.0f", round(value) + 0.0) : NULL;
}

/* The second normal form. */
static const char *plain_form(Patterns *patterns, const char *answer) {
    enum { MOST_LEVELS = 8 };
    answer = REWRITE(patterns, without_units, answer);
    for (int level = 0; level < MOST_LEVELS && strchr(answer, '\\'); level++)
        answer = REWRITE(patterns, unnest_latex, answer);
    answer = text_in_lower_case(patterns->arena, text_trimmed(patterns, REWRITE(patterns, to_plain_text, answer)));
    const char *integer = as_integer(patterns, answer);
    return integer ? integer : answer;
}

/* The members of a tuple or an interval, or the answer alone. */
static StringList parts_of(Patterns *patterns, const char *answer) {
    answer = REWRITE(patterns, without_thousands, answer);
    const char *inside = pattern_find(patterns, "^[][()]([^][()]+)[][()]$", answer);
    StringList parts = {0};
    if (!inside) LIST_PUSH(patterns->arena, parts, answer);
    while (inside) {
        const size_t length = strcspn(inside, ",");
        LIST_PUSH(patterns->arena, parts, arena_strndup(patterns->arena, inside, length));
        inside = inside[length] ? inside + length + 1 : NULL;
    }
    return parts;
}

/* Words would pass for products of letters. The limits on exponents are miles' own. */
static bool may_evaluate(Patterns *patterns, const char *a, const char *b) {
    static const Rewrite without_roots[] = {{"sqrt", ""}};
    const char *both = REWRITE(patterns, without_roots, arena_printf(patterns->arena, "%s %s", a, b));
    int letters = 0;
    for (int letter = 'a'; letter <= 'z'; letter++) letters += strchr(both, letter) != NULL;
    return letters <= 2 && !pattern_find(patterns, "\\^(?:\\(|[0-9]+\\^|[0-9]{2})", both);
}

/* A fraction must be in its lowest terms if the truth is, and an integer must be written as one. */
static bool parts_match(Patterns *patterns, const char *answer, const char *truth) {
    static const char fraction[] = "^-?[0-9]+.?/0*[1-9][0-9]*.?$";
    if (pattern_find(patterns, fraction, answer) && pattern_find(patterns, fraction, truth))
        return strcmp(answer, truth) == 0;
    const char *answer_digits = as_integer(patterns, answer), *truth_digits = as_integer(patterns, truth);
    if (answer_digits || truth_digits) return answer_digits && truth_digits && strcmp(answer_digits, truth_digits) == 0;
    return may_evaluate(patterns, answer, truth) && formulas_agree(truth, answer);
}

bool math_answers_match(Patterns *patterns, const char *answer, const char *truth) {
    const char *answer_latex = REWRITE(patterns, to_standard_latex, text_trimmed(patterns, answer));
    if (strcmp(answer_latex, REWRITE(patterns, to_standard_latex, text_trimmed(patterns, truth))) == 0) return true;
    answer = plain_form(patterns, answer);
    truth = plain_form(patterns, truth);
    if (strcmp(answer, truth) == 0) return true;
    if (!*answer || !*truth) return false;

    const StringList given = parts_of(patterns, answer), wanted = parts_of(patterns, truth);
    const bool same_brackets = answer[0] == truth[0] && answer[strlen(answer) - 1] == truth[strlen(truth) - 1];
    if (given.count != wanted.count || (wanted.count > 1 && !same_brackets)) return false;
    for (int64_t i = 0; i < wanted.count; i++) {
        if (!parts_match(patterns, given.items[i], wanted.items[i])) return false;
    }
    return true;
}

const char *dapo_normal_form(Patterns *patterns, const char *answer) {
    static const Rewrite rules[] = {
        {"(?s)^.*=", ""},
        {"an? ", ""},
        {"\\.\\$", "$$"},
        {"\\\\[$ ]| ", ""},
        {"mbox", "text"},
        {",?\\\\text\\{and\\}", ","},
        {"cents|childrentickets|cm|degrees|digits|dollars|edges|feet|gm|hours|inches|integers|km|meals|meters|minutes|"
         "mph|multiples|points|pounds|square|students|sue|units|ways",
         ""},
        {"\\\\text\\{(?:m?\\}(?:\\^[23])?|[s.]\\})", ""},
        {"\\\\l?dots|\\\\mathrm\\{th\\}|\\^\\\\circ|\\^\\{\\\\circ\\}|\\\\;|,\\\\!|\\{,\\}|\"", ""},
        {"<\\|(?:im_end|endoftext)\\|>", ""},
        {"^.*?\\$(.*?)\\$.*", "$1"},
        {"\\\\text\\{(.*?)\\}", "$1"},
        {"\\\\textbf\\{(.*?)\\}", "$1"},
        {"\\\\overline\\{(.*?)\\}", "$1"},
        {"\\\\boxed\\{(.*)\\}", "$1"},
        {"\\$", ""},
    };
    static const Rewrite without_commas[] = {{",", ""}};
    answer = REWRITE(patterns, rules, answer);
    if (pattern_find(patterns, "^[0-9,]+\\z", answer)) answer = REWRITE(patterns, without_commas, answer);
    return text_trimmed(patterns, answer);
}
