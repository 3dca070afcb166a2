#include "rl/formula.h"

#include <complex.h>
#include <ctype.h>
#include <float.h>
#include <math.h>
#include <string.h>

#include "base/random.h"

enum { POINTS = 4, DEEPEST = 64, LARGEST_FACTORIAL = 170 };

typedef long double complex Value;

typedef struct Parser {
    const char *next;
    uint64_t point;
    int depth;
    bool failed;
} Parser;

static bool take(Parser *p, const char *word) {
    const size_t length = strlen(word);
    if (p->failed || strncmp(p->next, word, length) != 0) return false;
    p->next += length;
    return true;
}

static Value fail(Parser *p) {
    p->failed = true;
    return 0;
}

static Value number(Parser *p) {
    long double digits = 0, divisor = 1;
    for (; isdigit((unsigned char)*p->next); p->next++) digits = 10 * digits + (*p->next - '0');
    if (!take(p, ".")) return digits;
    for (; isdigit((unsigned char)*p->next); p->next++) {
        digits = 10 * digits + (*p->next - '0');
        divisor *= 10;
    }
    return *p->next == '.' ? fail(p) : digits / divisor;
}

/* Negative at every other point, so that sqrt(x^2) is not x. */
static Value variable(const Parser *p, char letter) {
    return (0.5 + random_uniform(p->point, (uint64_t)letter)) * (p->point % 2 == 0 ? 1 : -1);
}

static bool is_whole(Value x, long double largest) {
    return cimagl(x) == 0 && creall(x) == roundl(creall(x)) && fabsl(creall(x)) <= largest;
}

/* Multiplying out a whole exponent keeps a real result real and exact. */
static Value raised(Value base, Value exponent) {
    if (!is_whole(exponent, DEEPEST)) return cpowl(base, exponent);
    Value result = 1;
    for (int i = 0; i < (int)fabsl(creall(exponent)); i++) result *= base;
    return creall(exponent) < 0 ? 1 / result : result;
}

/* An imaginary part of -0 would pick the root below the axis. */
static Value root(Value x) {
    return csqrtl(cimagl(x) == 0 ? creall(x) : x);
}

static Value factorial(Parser *p, Value x) {
    if (!is_whole(x, LARGEST_FACTORIAL) || creall(x) < 0) return fail(p);
    Value result = 1;
    for (int i = 2; i <= (int)creall(x); i++) result *= i;
    return result;
}

/* NOLINTBEGIN(misc-no-recursion): the grammar nests, to a depth that `factor` bounds. */
static Value sum(Parser *p);
static Value factor(Parser *p);

static Value atom(Parser *p) {
    if (take(p, "(")) {
        const Value inside = sum(p);
        return take(p, ")") ? inside : fail(p);
    }
    if (take(p, "sqrt")) return root(*p->next == '(' ? atom(p) : factor(p));
    if (take(p, "pi")) return M_PIl;
    const char first = *p->next;
    if (isdigit((unsigned char)first) || (first == '.' && isdigit((unsigned char)p->next[1]))) return number(p);
    if (!islower((unsigned char)first)) return fail(p);
    p->next++;
    return variable(p, first);
}

static Value power(Parser *p) {
    Value base = atom(p);
    if (take(p, "!")) base = factorial(p, base);
    return take(p, "^") || take(p, "**") ? raised(base, factor(p)) : base;
}

static Value factor(Parser *p) {
    if (p->failed || p->depth == DEEPEST) return fail(p);
    p->depth++;
    Value value;
    if (take(p, "-")) {
        value = -factor(p);
    } else {
        value = take(p, "+") ? factor(p) : power(p);
    }
    p->depth--;
    return value;
}

static Value product(Parser *p) {
    Value value = factor(p);
    while (!p->failed && *p->next && !strchr("+-)", *p->next)) {
        if (take(p, "/")) {
            value /= factor(p);
        } else {
            take(p, "*");
            value *= factor(p);
        }
    }
    return value;
}

static Value sum(Parser *p) {
    Value value = product(p);
    while (!p->failed && (*p->next == '+' || *p->next == '-')) value += product(p); /* which takes the sign */
    return value;
}
/* NOLINTEND(misc-no-recursion) */

static Value evaluate(const char *formula, uint64_t point) {
    Parser parser = {formula, point};
    const Value value = sum(&parser);
    return parser.failed || *parser.next ? NAN : value;
}

bool formulas_agree(const char *a, const char *b) {
    const long double tolerance = 4096 * LDBL_EPSILON;
    for (uint64_t point = 0; point < POINTS; point++) {
        const Value x = evaluate(a, point), y = evaluate(b, point);
        if (!isfinite(cabsl(x)) || !(cabsl(x - y) <= tolerance * cabsl(x))) return false;
    }
    return true;
}
