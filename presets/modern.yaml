# A small model of today's design, with a sound value for every size.
seq-length: 256
