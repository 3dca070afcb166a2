#include "kernels/cpu/sgemm.h"

#include "base/library.h"

/* The libraries want a stride of at least the row's length even where there is one row. */
static int64_t leading_dimension(Matrix m) {
    return max_i64(m.stride, m.cols);
}

#if defined(__x86_64__)

static int (*dnnl_sgemm)(char transpose_a, char transpose_b, int64_t m, int64_t n, int64_t k, float alpha,
                         const float *a, int64_t lda, const float *b, int64_t ldb, float beta, float *c, int64_t ldc);

bool sgemm_load(Error *err) {
    static const char *const files[] = {"libdnnl.so.3", "libdnnl.so.2", NULL};
    const Library library = {files, "braid multiplies matrices on the CPU with oneDNN. Install Debian's libdnnl-dev "
                                    "or conda-forge's onednn."};
    const LibrarySymbol symbol = {"dnnl_sgemm", (void *)&dnnl_sgemm};
    return library_load(&library, &symbol, 1, err);
}

void sgemm(const Matmul *p) {
    const int status =
        dnnl_sgemm(p->transpose_a ? 'T' : 'N', p->transpose_b ? 'T' : 'N', p->c.rows, p->c.cols,
                   p->transpose_a ? p->a.rows : p->a.cols, 1, p->a.data, leading_dimension(p->a), p->b.data,
                   leading_dimension(p->b), p->accumulate ? 1 : 0, p->c.data, leading_dimension(p->c));
    REQUIRE(status == 0);
}

#else

enum { CBLAS_ROW_MAJOR = 101, CBLAS_PLAIN = 111, CBLAS_TRANSPOSED = 112 };

static void (*cblas_sgemm)(int order, int transpose_a, int transpose_b, int m, int n, int k, float alpha,
                           const float *a, int lda, const float *b, int ldb, float beta, float *c, int ldc);

bool sgemm_load(Error *err) {
    enum { OPENBLAS_PTHREADS = 1 };
    static const char *const files[] = {"libopenblas.so.0", NULL};
    const Library library = {files, "braid multiplies matrices on this CPU with OpenBLAS. Install Debian's "
                                    "libopenblas-openmp-dev or conda-forge's openblas."};
    int (*threading)(void) = NULL;
    void (*set_threads)(int) = NULL;
    const LibrarySymbol symbols[] = {{"cblas_sgemm", (void *)&cblas_sgemm},
                                     {"openblas_get_parallel", (void *)&threading},
                                     {"openblas_set_num_threads", (void *)&set_threads}};
    if (!library_load(&library, symbols, COUNT(symbols), err)) return false;
    if (threading() == OPENBLAS_PTHREADS) set_threads(1); /* only the OpenMP build sees that it is inside a task */
    return true;
}

void sgemm(const Matmul *p) {
    cblas_sgemm(CBLAS_ROW_MAJOR, p->transpose_a ? CBLAS_TRANSPOSED : CBLAS_PLAIN,
                p->transpose_b ? CBLAS_TRANSPOSED : CBLAS_PLAIN, (int)p->c.rows, (int)p->c.cols,
                (int)(p->transpose_a ? p->a.rows : p->a.cols), 1, p->a.data, (int)leading_dimension(p->a), p->b.data,
                (int)leading_dimension(p->b), p->accumulate ? 1 : 0, p->c.data, (int)leading_dimension(p->c));
}

#endif
