/* What the families with Mamba-2 layers share. */
#pragma once

#include "model/families/common.h"

/* RMSNorm, no positions, no dropout, and the keys that both families spell alike. */
extern const ConfigRule mamba_like_config[];

/* The embedding and the final norm; and a layer. */
extern const NameRule mamba_body_names[], mamba_names[];
