/* The built-in rewards. docs/rl.md says what each does. */
#pragma once

#include "base/file.h"

typedef struct RewardRule {
    const struct RewardKind *kind; /* NULL: none */
    bool boxed;                    /* it sees only the response's boxed answer */
} RewardRule;

bool reward_rule_find(const char *name, RewardRule *rule, Error *err);

/* Refuses a label that the rule cannot use. */
bool reward_rule_check_label(RewardRule rule, const char *label, Error *err);

/* Both are valid UTF-8, and the label has been checked. */
double reward_rule_apply(RewardRule rule, Bytes response, const char *label);
