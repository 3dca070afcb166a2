#include "train/forecast.h"

#include <stdio.h>

#include "base/log.h"

/* A first step of SLOW_SECONDS dwarfs the warming up, and nobody should wait for a second one. */
static const double ENOUGH_SECONDS = 1, SLOW_SECONDS = 30;
enum { ENOUGH_STEPS = 8 };

void forecast_update(Forecast *forecast, Milestone now) {
    const bool is_first = forecast->warm.step == 0;
    const Milestone since = is_first ? forecast->start : forecast->warm;
    if (is_first) forecast->warm = now;
    const double timed = now.seconds - since.seconds;
    const bool enough =
        is_first ? timed >= SLOW_SECONDS : timed >= ENOUGH_SECONDS || now.step - since.step >= ENOUGH_STEPS;
    if (forecast->given || !(enough || now.step >= forecast->end.step)) return;

    const double left = timed * (double)(forecast->end.work - now.work) / (double)(now.work - since.work);
    char steps[64];
    if (now.step == since.step + 1) {
        snprintf(steps, sizeof steps, "step %lld", (long long)now.step);
    } else {
        snprintf(steps, sizeof steps, "steps %lld to %lld", (long long)since.step + 1, (long long)now.step);
    }
    log_info("Time:   about %s expected, at the pace of %s; validation and saving add to it",
             human_seconds(now.seconds - forecast->start.seconds + left).text, steps);
    forecast->given = true;
}
