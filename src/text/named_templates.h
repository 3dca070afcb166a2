/* The folder additional_chat_templates, where transformers keeps each template but the default as NAME.jinja. */
#pragma once

#include "base/json.h"

/* An object of the templates by name, empty if `directory` has no such folder. It lives as long as `arena`. */
Json *named_templates_read(Arena *arena, const char *directory, Error *err);

/* Makes the folder hold just these, which may be NULL. With none, there is no folder. */
bool named_templates_write(Json *templates, const char *directory, Error *err);
