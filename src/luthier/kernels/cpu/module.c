/* The kernels as a Python module. It takes NumPy arrays, with bf16 as uint16, and checks every shape and index. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "vectors.h"
#include "matrices.h"
#include "products.h"
#include "rowwise.h"
#include "attention.h"

#define ANY (-1)

static bool require(bool holds, const char *what) {
    if (!holds && !PyErr_Occurred()) PyErr_Format(PyExc_ValueError, "A CPU kernel needs %s.", what);
    return holds && !PyErr_Occurred();
}

/* The caller's arguments keep an array's memory alive, so its buffer can be released at once. A vector is one row. */
static Matrix view_of(PyObject *array, const char *formats, long rows, long columns) {
    Matrix matrix = {0};
    Py_buffer buffer;
    if (PyErr_Occurred() || PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO) < 0) return matrix;
    char format = buffer.format[0];
    int last = buffer.ndim - 1;
    if (require((last == 0 || last == 1) && strchr(formats, format), "a vector or a matrix of another type")) {
        matrix = (Matrix){buffer.buf, last ? buffer.shape[0] : 1, buffer.shape[last], last ? buffer.strides[0] : 0,
                          buffer.strides[last], format == 'H' ? BF16 : buffer.itemsize == 4 ? FP32 : INTEGERS};
        if (matrix.columns <= 1 || matrix.rows == 0) matrix.column_step = buffer.itemsize;
        else if (matrix.rows == 1 && !is_by_rows(matrix)) matrix.row_step = buffer.itemsize;
        require(is_by_rows(matrix) || matrix.row_step == buffer.itemsize, "adjacent rows or columns");
        require((rows == ANY || rows == matrix.rows) && (columns == ANY || columns == matrix.columns), "shapes that agree");
    }
    PyBuffer_Release(&buffer);
    return matrix;
}

#define FLOATS "fH"
#define MULTIPLIED (HAS_BF16 ? "fH" : "f")
#define INTEGER_FORMAT (sizeof(Integer) == 1 ? "b" : "h")

static Matrix rows_of(PyObject *array, const char *formats, long rows, long columns) {
    Matrix matrix = view_of(array, formats, rows, columns);
    require(is_by_rows(matrix), "a matrix that is stored by rows");
    return matrix;
}

static Matrix shaped_like(PyObject *array, Matrix other) {
    return rows_of(array, other.type == FP32 ? "f" : "H", other.rows, other.columns);
}

static Matrix optional(PyObject *array, long rows, long columns) {
    return array == Py_None ? (Matrix){0} : rows_of(array, FLOATS, rows, columns);
}

static void *vector_of(PyObject *array, const char *format, long count) { return rows_of(array, format, 1, count).data; }

static bool are_within(const int32_t *values, long count, long end) {
    bool holds = !PyErr_Occurred();
    for (long place = 0; holds && place < count; place++) holds = values[place] >= 0 && values[place] < end;
    return require(holds, "indices within bounds");
}

#define PARSE(...) if (!PyArg_ParseTuple(arguments, __VA_ARGS__)) return NULL
#define IF_VALID(call) do { if (!require(team.threads, "use_threads to be called first")) return NULL; call; Py_RETURN_NONE; } while (0)
#define KERNEL(name) static PyObject *name##_kernel(PyObject *module, PyObject *arguments)

KERNEL(use_threads) {
    unsigned long long address;
    long threads;
    PARSE("Kl", &address, &threads);
    threads = address ? larger(1, threads) : 1;
    if (threads != team.threads) {
        char *workspaces = aligned_alloc(4096, threads * WORKSPACE_BYTES);
        if (!workspaces) return PyErr_NoMemory();
        free(team.workspaces);
        team.workspaces = workspaces;
    }
    team.start = (StartTeam *)(uintptr_t)address, team.threads = threads;
    Py_RETURN_NONE;
}

KERNEL(bytes_to_cache_line) {
    PyObject *bytes;
    PARSE("O", &bytes);
    Matrix room = view_of(bytes, "B", 1, ANY);
    return PyErr_Occurred() ? NULL : PyLong_FromSize_t(-(uintptr_t)room.data % 64);
}

static Term term_of(PyObject *pair, Matrix out) {
    PyObject *left, *right, *scales;
    Term term = {0};
    if (!require(PyTuple_Check(pair), "pairs") || !PyArg_ParseTuple(pair, "OO", &left, &right)) return term;
    term.right = view_of(right, FLOATS, ANY, out.columns);
    require(term.right.rows > 0, "something to multiply");
    if (!PyTuple_Check(left)) {
        term.left = rows_of(left, MULTIPLIED, out.rows, term.right.rows);
    } else if (PyArg_ParseTuple(left, "OO", &left, &scales)) {
        term.left = rows_of(left, INTEGER_FORMAT, out.rows, pieces_of(term.right.rows, ROTATED) * ROTATED);
        term.row_scales = vector_of(scales, "f", out.rows);
    }
    return term;
}

KERNEL(multiply) {
    PyObject *out, *terms, *added = Py_None;
    Product product = {.factor = 1};
    PARSE("OO!|Of", &out, &PyList_Type, &terms, &added, &product.factor);
    product.out = view_of(out, FLOATS, ANY, ANY);
    product.added = optional(added, product.out.rows, product.out.columns);
    require(is_by_rows(product.out) || (product.out.type == FP32 && added == Py_None), "an output by rows");
    product.term_count = PyList_Size(terms);
    if (!require(product.term_count > 0 && product.term_count <= MOST_TERMS, "one to eight terms")) return NULL;
    for (long number = 0; number < product.term_count; number++)
        product.terms[number] = term_of(PyList_GetItem(terms, number), product.out);
    IF_VALID(run_product(&product));
}

KERNEL(copy) {
    PyObject *target, *source;
    PARSE("OO", &target, &source);
    Copying job = {.target = rows_of(target, FLOATS, ANY, ANY)};
    job.source = view_of(source, FLOATS, job.target.rows, job.target.columns);
    IF_VALID(run_rows(copy_rows, &job, pieces_of(job.target.rows, LANES), LANES * job.target.columns));
}

KERNEL(quantize) {
    PyObject *integers, *scales, *source;
    PARSE("OOO", &integers, &scales, &source);
    Quantizing job = {.source = rows_of(source, FLOATS, ANY, ANY)};
    job.integers = rows_of(integers, INTEGER_FORMAT, job.source.rows, pieces_of(job.source.columns, ROTATED) * ROTATED);
    job.scales = vector_of(scales, "f", job.source.rows);
    require(job.integers.columns <= WIDEST_QUANTIZED, "narrower rows");
    IF_VALID(run_rows(quantize_row, &job, job.source.rows, job.source.columns));
}

static Norm norm_of(PyObject *out, PyObject *inputs, PyObject *gain, float eps) {
    Matrix source = rows_of(inputs, FLOATS, ANY, ANY);
    return (Norm){source, rows_of(gain, FLOATS, 1, source.columns), rows_of(out, FLOATS, source.rows, source.columns),
                  .eps = eps};
}

KERNEL(norm) {
    PyObject *out, *inputs, *gain;
    float eps;
    PARSE("OOOf", &out, &inputs, &gain, &eps);
    Norm job = norm_of(out, inputs, gain, eps);
    IF_VALID(run_rows(norm_row, &job, job.out.rows, job.out.columns));
}

KERNEL(norm_backward) {
    PyObject *out, *inputs, *gain, *grad, *added;
    float eps;
    PARSE("OOOfOO", &out, &inputs, &gain, &eps, &grad, &added);
    Norm job = norm_of(out, inputs, gain, eps);
    job.grad = shaped_like(grad, job.inputs);
    job.added = optional(added, job.out.rows, job.out.columns);
    IF_VALID(run_rows(norm_backward_row, &job, job.out.rows, job.out.columns));
}

KERNEL(rope) {
    PyObject *heads, *cosines, *sines;
    int is_backward = 0;
    PARSE("OOO|p", &heads, &cosines, &sines, &is_backward);
    Rope job = {.heads = rows_of(heads, FLOATS, ANY, ANY), .direction = is_backward ? -1 : 1};
    job.cosines = rows_of(cosines, FLOATS, job.heads.rows, ANY);
    job.sines = shaped_like(sines, job.cosines);
    require(job.cosines.columns && job.heads.columns % (2 * job.cosines.columns) == 0, "whole heads");
    IF_VALID(run_rows(rope_row, &job, job.heads.rows, job.heads.columns));
}

static PyObject *run_swiglu(RowTask *task, PyObject *arguments) {
    PyObject *out, *gate, *up;
    PARSE("OOO", &out, &gate, &up);
    Matrix first = rows_of(gate, FLOATS, ANY, ANY);
    Swiglu job = {first, shaped_like(up, first), shaped_like(out, first)};
    IF_VALID(run_rows(task, &job, first.rows, first.columns));
}

KERNEL(swiglu) { return run_swiglu(swiglu_row, arguments); }
KERNEL(swiglu_backward) { return run_swiglu(swiglu_backward_row, arguments); }

KERNEL(dropout) {
    PyObject *out, *inputs;
    Dropout job;
    PARSE("OOfI", &out, &inputs, &job.rate, &job.seed);
    job.inputs = rows_of(inputs, FLOATS, ANY, ANY);
    job.out = shaped_like(out, job.inputs);
    IF_VALID(run_rows(dropout_row, &job, job.out.rows, job.out.columns));
}

KERNEL(cross_entropy) {
    PyObject *losses, *likeliest, *logits, *starts, *tokens, *weights;
    PARSE("OOOOOO", &losses, &likeliest, &logits, &starts, &tokens, &weights);
    Matrix scores = rows_of(logits, FLOATS, ANY, ANY), found = rows_of(losses, "f", 1, ANY);
    CrossEntropy job = {scores, vector_of(starts, "i", scores.rows + 1), vector_of(tokens, "i", found.columns),
                        weights == Py_None ? NULL : vector_of(weights, "f", found.columns), (float *)found.data,
                        vector_of(likeliest, "i", scores.rows)};
    require(scores.columns <= LARGEST_VOCABULARY, "a smaller vocabulary");
    are_within(job.starts, scores.rows + 1, found.columns + 1);
    are_within(job.tokens, found.columns, scores.columns);
    IF_VALID(run_rows(cross_entropy_row, &job, scores.rows, scores.columns));
}

/* `settings` are the key heads, a head's width, the scale, and the window or 0. */
static Attention attention_of(PyObject *out, PyObject *queries, PyObject *positions, PyObject *settings) {
    Attention own = {.queries = rows_of(queries, MULTIPLIED, ANY, ANY)};
    if (!PyErr_Occurred()) PyArg_ParseTuple(settings, "llfi", &own.key_heads, &own.width, &own.scale, &own.window);
    if (!require(own.key_heads > 0 && own.width > 0 && own.width <= WIDEST_HEAD, "narrower heads")) return own;
    own.window = own.window > 0 ? own.window : 1 << 30;
    own.group = own.queries.columns / (own.key_heads * own.width);
    require(own.group && own.group * own.key_heads * own.width == own.queries.columns, "whole groups of heads");
    own.out = shaped_like(out, own.queries);
    own.positions = vector_of(positions, "i", own.queries.rows);
    return own;
}

static bool read_tree(Tree *tree, PyObject *arguments, PyObject **grads) {
    PyObject *out, *log_sums, *queries, *keys, *values, *positions, *ends, *settings;
    if (!PyArg_ParseTuple(arguments, "OOOOOOOO!|OOOO", &out, &log_sums, &queries, &keys, &values, &positions, &ends,
                          &PyTuple_Type, &settings, grads, grads + 1, grads + 2, grads + 3))
        return false;
    Attention own = attention_of(out, queries, positions, settings);
    own.log_sums = vector_of(log_sums, "f", own.queries.rows * own.key_heads * own.group);
    tree->attention = own;
    tree->keys = rows_of(keys, FLOATS, own.queries.rows, own.key_heads * own.width);
    tree->values = shaped_like(values, tree->keys);
    tree->subtree_ends = vector_of(ends, "i", own.queries.rows);
    return !PyErr_Occurred();
}

KERNEL(attend) {
    PyObject *unused[4];
    Tree tree;
    if (!read_tree(&tree, arguments, unused)) return NULL;
    IF_VALID(run_tasks(attend_in_tree, &tree, tree.attention.key_heads * query_blocks(&tree.attention)));
}

KERNEL(attend_backward) {
    PyObject *grads[4] = {Py_None, Py_None, Py_None, Py_None};
    Tree tree;
    if (!read_tree(&tree, arguments, grads)) return NULL;
    tree.grad = shaped_like(grads[0], tree.attention.queries);
    tree.grad_queries = shaped_like(grads[1], tree.attention.queries);
    tree.grad_keys = shaped_like(grads[2], tree.keys);
    tree.grad_values = shaped_like(grads[3], tree.keys);
    if (!require(team.threads, "use_threads to be called first")) return NULL;
    /* The fewest shares of a key head with which every thread has as many tasks as the others. */
    long key_heads = tree.attention.key_heads, key_blocks = pieces_of(tree.keys.rows, KEY_ROWS);
    tree.shares = 1;
    while (tree.shares * key_heads % team.threads && tree.shares * key_heads < 3 * team.threads) tree.shares++;
    tree.key_sums = aligned_alloc(64, (tree.shares * key_heads * key_blocks + 1) * 2 * tree.attention.width * KEY_ROWS * 4);
    if (!tree.key_sums) return PyErr_NoMemory();
    run_tasks(differentiate_share, &tree, key_heads * tree.shares);
    run_tasks(collect_key_sums, &tree, key_heads * key_blocks);
    free(tree.key_sums);
    Py_RETURN_NONE;
}

static void check_cache(const Cache *cache, long runs, long spans, long stores) {
    const Attention *own = &cache->attention;
    if (!are_within((const int32_t *)cache->runs, 4 * runs, INT32_MAX)) return;
    if (!are_within((const int32_t *)cache->spans, 5 * spans, INT32_MAX)) return;
    for (const Run *run = cache->runs; run < cache->runs + runs; run++)
        require((long)run->first_token + run->tokens <= own->queries.rows && (long)run->first_span + run->spans <= spans,
                "runs within bounds");
    for (const Span *span = cache->spans; span < cache->spans + spans; span++) {
        long end = span->first_row + (own->key_heads - 1) * span->head_rows + span->length;
        require(2L * span->store + 1 < stores && end <= cache->stores[2 * span->store].rows, "spans within bounds");
    }
}

KERNEL(attend_cached) {
    PyObject *out, *queries, *positions, *settings, *runs, *spans, *stores;
    PARSE("OOOO!OOO!", &out, &queries, &positions, &PyTuple_Type, &settings, &runs, &spans, &PyList_Type, &stores);
    Matrix run_table = rows_of(runs, "i", 1, ANY), span_table = rows_of(spans, "i", 1, ANY);
    long count = PyList_Size(stores);
    Matrix *views = calloc(count + 1, sizeof(Matrix));
    if (!views) return PyErr_NoMemory();
    Cache cache = {attention_of(out, queries, positions, settings), (Run *)run_table.data, (Span *)span_table.data, views};
    for (long number = 0; number < count; number++)
        views[number] = rows_of(PyList_GetItem(stores, number), FLOATS, number % 2 ? views[number - 1].rows : ANY,
                                cache.attention.width);
    check_cache(&cache, run_table.columns / 4, span_table.columns / 5, count);
    if (require(team.threads, "use_threads to be called first"))
        run_tasks(attend_in_cache, &cache, run_table.columns / 4 * cache.attention.key_heads);
    free(views);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

#define METHOD(name, signature) {#name, name##_kernel, METH_VARARGS, #name signature}

static PyMethodDef methods[] = {
    METHOD(use_threads, "(address_of_gomp_parallel, threads)"),
    METHOD(bytes_to_cache_line, "(bytes)"),
    METHOD(multiply, "(out, [(left, right), ...], added=None, factor=1). A left side may be (integers, scales)."),
    METHOD(copy, "(target, source)"),
    METHOD(quantize, "(integers, scales, source)"),
    METHOD(norm, "(out, inputs, gain, eps)"),
    METHOD(norm_backward, "(out, inputs, gain, eps, grad, added)"),
    METHOD(rope, "(heads, cosines, sines, is_backward=False)"),
    METHOD(swiglu, "(out, gate, up)"),
    METHOD(swiglu_backward, "(grad, gate, up)"),
    METHOD(dropout, "(out, inputs, rate, seed)"),
    METHOD(cross_entropy, "(losses, likeliest, logits, starts, tokens, weights)"),
    METHOD(attend, "(out, log_sums, queries, keys, values, positions, subtree_ends, settings)"),
    METHOD(attend_backward, "(the arguments of attend, grad, grad_queries, grad_keys, grad_values)"),
    METHOD(attend_cached, "(out, queries, positions, settings, runs, spans, stores)"),
    {NULL},
};

#define JOINED(first, second) first##second
#define INITIALIZER(name) JOINED(PyInit_, name)

PyMODINIT_FUNC INITIALIZER(MODULE_NAME)(void) {
    static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "cpu_kernels", NULL, -1, methods};
    PyObject *module = PyModule_Create(&definition);
    if (!module) return NULL;
    PyModule_AddIntConstant(module, "HAS_BF16", HAS_BF16);
    PyModule_AddIntConstant(module, "INTEGER_BYTES", sizeof(Integer));
    PyModule_AddIntMacro(module, ROTATED);
    PyModule_AddIntMacro(module, WIDEST_HEAD);
    PyModule_AddIntMacro(module, LARGEST_VOCABULARY);
    return module;
}
