#include "text/unicode.h"

const UnicodeRange unicode_ranges[] = {
#include "text/unicode_table.inc"
    {CODE_POINTS, 0}};

const UnicodeRange *unicode_range_of(int32_t code_point) {
    const UnicodeRange *range = unicode_ranges;
    for (size_t count = COUNT(unicode_ranges); count > 1; count -= count / 2) {
        if (range[count / 2].first <= code_point) range += count / 2;
    }
    return range;
}
