/* The forms of attention's three passes. `deltas` is [heads, tokens]: o . d_o, which equals the sum over j of
 * p_j dp_j. With p = exp(s - log_sum) and dp_j = d_o . v_j (times dropout's factor),
 *     ds = p (dp - delta);    dq = scale * ds k;    dk = scale * ds^T q;    dv = p^T d_o
 * dq has one pass and dk and dv another, each of which recomputes p and dp. That takes seven products where five would
 * do, but every sum then has one owner and a fixed order. */
#pragma once

#include "kernels/cuda/attention_jobs.cuh"

struct AttentionForm {
    void (*forward)(Launch *, const Attention &, Owner, const DecodedParts &);
    void (*query_gradients)(Launch *, const Attention &, const float *deltas);

    /* op.dk and op.dv may be fp32, with several heads for each KV head: see schedule_jobs. */
    void (*key_gradients)(Launch *, const Attention &, const float *deltas);
    int (*key_strip_height)(const Launch *, const Attention &);
};

/* The fastest form that takes the operands. */
const AttentionForm &attention_form(const Launch *launch, const Attention &op);

/* Any element type and head size. */
void general_forward(Launch *launch, const Attention &op, Owner owner, const DecodedParts &parts);
void general_query_gradients(Launch *launch, const Attention &op, const float *deltas);
void general_key_gradients(Launch *launch, const Attention &op, const float *deltas);
int general_key_strip_height(const Launch *launch, const Attention &op);

/* On tensor cores: 16-bit elements, heads of at most WIDEST_FLASH_HEAD, and a scale above 0. */
constexpr int WIDEST_FLASH_HEAD = 256;
void flash_forward(Launch *launch, const Attention &op, Owner owner, const DecodedParts &parts);
void flash_decode(Launch *launch, const Attention &op, const DecodedParts &parts); /* for Owner::DECODED_HEADS */
void flash_query_gradients(Launch *launch, const Attention &op, const float *deltas);
void flash_key_gradients(Launch *launch, const Attention &op, const float *deltas);
int flash_key_strip_height(const Launch *launch, const Attention &op);

/* On Hopper's wgmma: those of the above with heads of 64, 128, 256 or 192 and 128, aligned rows and no dropout. */
bool hopper_takes(const Attention &op);
void hopper_forward(Launch *launch, const Attention &op, Owner owner, const DecodedParts &parts);
void hopper_query_gradients(Launch *launch, const Attention &op, const float *deltas);
void hopper_key_gradients(Launch *launch, const Attention &op, const float *deltas);
int hopper_key_strip_height(const Launch *launch, const Attention &op);
