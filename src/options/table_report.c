/* The options of `braid report`. */
#include "options/table.h"

static const Option report[] = {
    {"runs", OPTION_LIST, NULL, "The runs' --save directories, or their metrics files. The flag itself may be left out",
     .placeholder = "DIR", .takes_bare_words = true},
    {"labels", OPTION_LIST, NULL, "A name for each run; by default its directory's", .placeholder = "NAME"},
    {"title", OPTION_TEXT, NULL, "The page's heading; by default the runs' names"},
};

const OptionTopic report_topics[] = {
    {"Comparing runs", report, COUNT(report), COMMAND_REPORT},
    {0},
};
