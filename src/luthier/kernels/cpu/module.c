/* The kernels as a Python module. It takes NumPy arrays, with bf16 as uint16, and checks every shape and index. */

#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "vectors.h"
#include "matrices.h"
#include "panels.h"
#include "products.h"
#include "rowwise.h"
#include "layers.h"
#include "attention.h"
#include "optimizer.h"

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
        matrix = dense(buffer.buf, last ? buffer.shape[0] : 1, buffer.shape[last], format == 'H' ? BF16 : FP32);
        matrix.row_step = last ? buffer.strides[0] : 0, matrix.column_step = buffer.strides[last];
        if (matrix.columns <= 1 || matrix.rows == 0) matrix.column_step = buffer.itemsize;
        else if (matrix.rows == 1 && !is_by_rows(matrix)) matrix.row_step = buffer.itemsize;
        require(is_by_rows(matrix) || matrix.row_step == buffer.itemsize, "adjacent rows or columns");
        require((rows == ANY || rows == matrix.rows) && (columns == ANY || columns == matrix.columns),
                "shapes that agree");
    }
    PyBuffer_Release(&buffer);
    return matrix;
}

#define FLOATS "fH"
#define MULTIPLIED (HAS_BF16 ? "fH" : "f")

static Matrix rows_of(PyObject *array, const char *formats, long rows, long columns) {
    Matrix matrix = view_of(array, formats, rows, columns);
    require(is_by_rows(matrix), "a matrix that is stored by rows");
    return matrix;
}

static const char *format_of(Matrix matrix) { return matrix.type == FP32 ? "f" : "H"; }

static Matrix shaped_like(PyObject *array, Matrix other) {
    return rows_of(array, format_of(other), other.rows, other.columns);
}

static Matrix optional(PyObject *array, const char *formats, long rows, long columns) {
    return array == Py_None ? (Matrix){0} : rows_of(array, formats, rows, columns);
}

static void *vector_of(PyObject *array, const char *format, long count) {
    return rows_of(array, format, 1, count).data;
}

static bool are_within(const int32_t *values, long count, long end) {
    bool holds = !PyErr_Occurred();
    for (long place = 0; holds && place < count; place++) holds = values[place] >= 0 && values[place] < end;
    return require(holds, "indices within bounds");
}

static bool can_run(void) { return require(team.threads, "use_threads to be called first"); }

#define PARSE(...) \
    if (!PyArg_ParseTuple(arguments, __VA_ARGS__)) return NULL
#define IF_VALID(call)               \
    do {                             \
        if (!can_run()) return NULL; \
        call;                        \
        Py_RETURN_NONE;              \
    } while (0)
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

KERNEL(multiply) {
    PyObject *out, *left, *right;
    PARSE("OOO", &out, &left, &right);
    Term term = {rows_of(left, MULTIPLIED, ANY, ANY)};
    term.right = view_of(right, FLOATS, term.left.columns, ANY);
    Product product = {rows_of(out, FLOATS, term.left.rows, term.right.columns), .terms = {term}, term.right.rows > 0};
    product.factor = 1, product.shares = shares_of(term.left.rows, larger(1, term.right.rows), term.right.columns);
    IF_VALID(run_tasks(multiply_share, &product, product.shares));
}

KERNEL(multiply_sparse) {
    PyObject *out, *left, *right;
    PARSE("OOO", &out, &left, &right);
    SparseProduct job = {rows_of(left, FLOATS, ANY, ANY)};
    job.right = rows_of(right, FLOATS, job.left.columns, ANY);
    job.out = rows_of(out, format_of(job.left), job.left.rows, job.right.columns);
    require(job.right.columns <= WIDEST_QUANTIZED / 2, "narrower layers");
    IF_VALID(run_rows(sparse_product_row, &job, job.left.rows, job.left.columns));
}

KERNEL(count_ranges) {
    long depth, columns;
    PARSE("ll", &depth, &columns);
    return PyLong_FromLong(count_ranges(depth, columns));
}

static void read_layer(Layer *layer, PyObject *description, Matrix inputs, bool in_integers, bool is_backward) {
    PyObject *weight, *ranges, *bias, *down, *up, *outer, *narrow, *grad_down = Py_None, *grad_up = Py_None;
    if (!require(PyTuple_Check(description), "a tuple for each layer")) return;
    if (!PyArg_ParseTuple(description, "OOOOOffIOO|OO", &weight, &ranges, &bias, &down, &up, &layer->scaling,
                          &layer->dropout, &layer->seed, &outer, &narrow, &grad_down, &grad_up))
        return;
    layer->outer = rows_of(outer, format_of(inputs), inputs.rows, ANY);
    long width = layer->outer.columns;
    require(width && inputs.columns && larger(width, inputs.columns) <= WIDEST_QUANTIZED, "narrower layers");
    if (weight != Py_None) layer->weight = view_of(weight, FLOATS, width, inputs.columns);
    long depth = is_backward ? width : inputs.columns, columns = is_backward ? inputs.columns : width;
    if (in_integers) layer->ranges = vector_of(ranges, "f", count_ranges(depth, columns));
    layer->bias = optional(bias, FLOATS, 1, width);
    if (down == Py_None) {
        layer->dropout = 0;
        return;
    }
    layer->down = view_of(down, FLOATS, ANY, inputs.columns);
    require(layer->down.rows, "a rank above 0");
    layer->up = view_of(up, FLOATS, width, layer->down.rows);
    layer->narrow = rows_of(narrow, format_of(inputs), inputs.rows, layer->down.rows);
    layer->grad_down = optional(grad_down, "f", layer->down.rows, inputs.columns);
    layer->grad_up = optional(grad_up, "f", width, layer->down.rows);
}

static PyObject *project(PyObject *arguments, bool is_backward) {
    PyObject *layers, *inputs, *other;
    int in_integers;
    PARSE("O!OOp", &PyList_Type, &layers, &inputs, &other, &in_integers);
    Layers group = {
        .count = PyList_Size(layers), .in_integers = in_integers, .inputs = rows_of(inputs, MULTIPLIED, ANY, ANY)};
    if (!require(group.count > 0 && group.count <= MOST_LAYERS, "one to three layers")) return NULL;
    for (long number = 0; number < group.count; number++)
        read_layer(group.layers + number, PyList_GetItem(layers, number), group.inputs, in_integers, is_backward);
    if (is_backward) group.other = shaped_like(other, group.inputs);
    else if (other != Py_None && require(group.count == 1, "one layer to add to"))
        group.other = shaped_like(other, group.layers[0].outer);
    require(group.inputs.rows || !is_backward, "tokens to learn from");
    IF_VALID(if (!run_layers(&group, is_backward)) return PyErr_NoMemory());
}

KERNEL(project) { return project(arguments, false); }
KERNEL(project_backward) { return project(arguments, true); }

KERNEL(copy) {
    PyObject *target, *source;
    PARSE("OO", &target, &source);
    Copying job = {.target = rows_of(target, FLOATS, ANY, ANY)};
    job.source = view_of(source, FLOATS, job.target.rows, job.target.columns);
    IF_VALID(run_rows(copy_rows, &job, pieces_of(job.target.rows, LANES), LANES * job.target.columns));
}

static Norm norm_of(PyObject *out, PyObject *inputs, PyObject *gain, float eps) {
    Matrix source = rows_of(inputs, FLOATS, ANY, ANY);
    return (Norm){source, rows_of(gain, FLOATS, 1, source.columns), shaped_like(out, source), .eps = eps};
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
    job.added = optional(added, format_of(job.out), job.out.rows, job.out.columns);
    IF_VALID(run_rows(norm_backward_row, &job, job.out.rows, job.out.columns));
}

KERNEL(layer_norm) {
    PyObject *out, *inputs, *gain, *bias;
    float eps;
    PARSE("OOOfO", &out, &inputs, &gain, &eps, &bias);
    Norm job = norm_of(out, inputs, gain, eps);
    job.bias = rows_of(bias, FLOATS, 1, job.out.columns);
    IF_VALID(run_rows(layer_norm_row, &job, job.out.rows, job.out.columns));
}

KERNEL(layer_norm_backward) {
    PyObject *out, *inputs, *gain, *grad;
    float eps;
    PARSE("OOOfO", &out, &inputs, &gain, &eps, &grad);
    Norm job = norm_of(out, inputs, gain, eps);
    job.grad = shaped_like(grad, job.inputs);
    IF_VALID(run_rows(layer_norm_backward_row, &job, job.out.rows, job.out.columns));
}

KERNEL(rope) {
    PyObject *heads, *cosines, *sines;
    int is_backward = 0;
    PARSE("OOO|p", &heads, &cosines, &sines, &is_backward);
    Rope job = {.heads = rows_of(heads, FLOATS, ANY, ANY), .direction = is_backward ? -1 : 1};
    job.cosines = rows_of(cosines, "f", job.heads.rows, ANY);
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

static PyObject *run_gelu(RowTask *task, PyObject *arguments) {
    PyObject *out, *inputs;
    PARSE("OO", &out, &inputs);
    Matrix source = rows_of(inputs, FLOATS, ANY, ANY);
    Gelu job = {source, shaped_like(out, source)};
    IF_VALID(run_rows(task, &job, source.rows, source.columns));
}

KERNEL(gelu) { return run_gelu(gelu_row, arguments); }
KERNEL(gelu_backward) { return run_gelu(gelu_backward_row, arguments); }

KERNEL(log_softmax) {
    PyObject *out, *likeliest, *logits;
    PARSE("OOO", &out, &likeliest, &logits);
    Matrix scores = rows_of(logits, FLOATS, ANY, ANY);
    LogSoftmax job = {scores, rows_of(out, "f", scores.rows, scores.columns), vector_of(likeliest, "i", scores.rows)};
    require(scores.columns <= LARGEST_VOCABULARY, "a smaller vocabulary");
    IF_VALID(run_rows(log_softmax_row, &job, scores.rows, scores.columns));
}

KERNEL(cross_entropy) {
    PyObject *losses, *likeliest, *logits, *starts, *tokens, *weights;
    PARSE("OOOOOO", &losses, &likeliest, &logits, &starts, &tokens, &weights);
    Matrix scores = rows_of(logits, FLOATS, ANY, ANY), found = rows_of(losses, "f", 1, ANY);
    CrossEntropy job = {scores,
                        vector_of(starts, "i", scores.rows + 1),
                        vector_of(tokens, "i", found.columns),
                        weights == Py_None ? NULL : vector_of(weights, "f", found.columns),
                        (float *)found.data,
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
    PyObject *out, *log_sums, *queries, *keys, *values, *positions, *ends, *starts, *bias, *settings;
    if (!PyArg_ParseTuple(arguments, "OOOOOOOOOO!|OOOO", &out, &log_sums, &queries, &keys, &values, &positions, &ends,
                          &starts, &bias, &PyTuple_Type, &settings, grads, grads + 1, grads + 2, grads + 3))
        return false;
    Attention own = attention_of(out, queries, positions, settings);
    own.log_sums = vector_of(log_sums, "f", own.queries.rows * own.key_heads * own.group);
    tree->attention = own;
    tree->keys = rows_of(keys, format_of(own.queries), own.queries.rows, own.key_heads * own.width);
    tree->values = shaped_like(values, tree->keys);
    tree->subtree_ends = vector_of(ends, "i", own.queries.rows);
    tree->text_starts = starts == Py_None ? NULL : vector_of(starts, "i", own.queries.rows);
    tree->bias = optional(bias, "f", own.key_heads, 2 * (own.queries.rows + KEY_ROWS) + 1);
    require(!tree->bias.data || own.group == 1, "keys for each head beside a bias");
    if (tree->text_starts) are_within(tree->subtree_ends, own.queries.rows, own.queries.rows + 1);
    return !PyErr_Occurred();
}

KERNEL(attend) {
    PyObject *unused[4];
    Tree tree;
    if (!read_tree(&tree, arguments, unused)) return NULL;
    IF_VALID(run_tasks(attend_in_tree, &tree,
                       tree.attention.key_heads * pieces_of(query_rows(&tree.attention), QUERY_ROWS)));
}

KERNEL(attend_backward) {
    PyObject *grads[4] = {Py_None, Py_None, Py_None, Py_None};
    Tree tree;
    if (!read_tree(&tree, arguments, grads)) return NULL;
    tree.grad = shaped_like(grads[0], tree.attention.queries);
    tree.grad_queries = shaped_like(grads[1], tree.attention.queries);
    tree.grad_keys = shaped_like(grads[2], tree.keys);
    tree.grad_values = shaped_like(grads[3], tree.keys);
    if (!can_run()) return NULL;
    /* The fewest shares of a key head with which every thread has as many tasks as the others. */
    long key_heads = tree.attention.key_heads;
    tree.shares = 1;
    while (tree.shares * key_heads % team.threads && tree.shares * key_heads < 3 * team.threads) tree.shares++;
    tree.rooms = aligned_alloc(64, tree.shares * key_heads * room_bytes(&tree) + 64);
    if (!tree.rooms) return PyErr_NoMemory();
    run_tasks(differentiate_share, &tree, key_heads * tree.shares);
    run_rows(collect_key_sums, &tree, tree.keys.rows, 2 * tree.keys.columns);
    free(tree.rooms);
    Py_RETURN_NONE;
}

static void check_cache(const Cache *cache, long runs, long spans, long stores) {
    const Attention *own = &cache->attention;
    if (!are_within((const int32_t *)cache->runs, 4 * runs, INT32_MAX)) return;
    if (!are_within((const int32_t *)cache->spans, 5 * spans, INT32_MAX)) return;
    for (const Run *run = cache->runs; run < cache->runs + runs; run++)
        require(
            (long)run->first_token + run->tokens <= own->queries.rows && (long)run->first_span + run->spans <= spans,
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
    Cache cache = {attention_of(out, queries, positions, settings), (Run *)run_table.data, (Span *)span_table.data,
                   views};
    for (long number = 0; number < count; number++)
        views[number] = rows_of(PyList_GetItem(stores, number), FLOATS, number % 2 ? views[number - 1].rows : ANY,
                                cache.attention.width);
    check_cache(&cache, run_table.columns / 4, span_table.columns / 5, count);
    if (can_run()) run_tasks(attend_in_cache, &cache, run_table.columns / 4 * cache.attention.key_heads);
    free(views);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

/* Few large tensors are cut into parts. That depends on their number alone, so the sum is the same on any threads. */
static long parts_for(long tensors) { return pieces_of(256, larger(1, tensors)); }

KERNEL(sum_of_squares) {
    PyObject *grads;
    PARSE("O!", &PyList_Type, &grads);
    long count = PyList_Size(grads), parts = parts_for(count);
    Parameter *parameters = calloc(count + 1, sizeof(Parameter) + parts * sizeof(double));
    if (!parameters) return PyErr_NoMemory();
    Update update = {parameters, parts, .squares = (double *)(parameters + count)};
    for (long number = 0; number < count; number++)
        parameters[number].grad = rows_of(PyList_GetItem(grads, number), "f", 1, ANY);
    if (can_run()) run_tasks(sum_squares, &update, count * parts);
    double total = 0;
    for (long number = 0; number < count * parts; number++) total += update.squares[number];
    free(parameters);
    return PyErr_Occurred() ? NULL : PyFloat_FromDouble(total);
}

static void read_parameter(Parameter *parameter, PyObject *arrays) {
    PyObject *weight, *mean, *square, *step, *grad;
    if (!require(PyTuple_Check(arrays), "a tuple for each tensor")) return;
    if (!PyArg_ParseTuple(arrays, "OOOOO", &weight, &mean, &square, &step, &grad)) return;
    Matrix like = rows_of(weight, "f", 1, ANY);
    *parameter = (Parameter){like, shaped_like(grad, like), shaped_like(mean, like), shaped_like(square, like)};
    float *steps = vector_of(step, "f", 1);
    if (!PyErr_Occurred()) parameter->step = ++*steps;
}

KERNEL(adamw) {
    PyObject *tensors;
    Update own;
    PARSE("O!dddddd", &PyList_Type, &tensors, &own.lr, &own.beta1, &own.beta2, &own.eps, &own.decay, &own.grad_factor);
    long count = PyList_Size(tensors);
    Parameter *parameters = calloc(count + 1, sizeof(Parameter));
    if (!parameters) return PyErr_NoMemory();
    own.parameters = parameters, own.parts = parts_for(count);
    for (long number = 0; number < count; number++)
        read_parameter(parameters + number, PyList_GetItem(tensors, number));
    if (can_run()) run_tasks(step_adamw, &own, count * own.parts);
    free(parameters);
    return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
}

#define METHOD(name, signature) {#name, name##_kernel, METH_VARARGS, #name signature}

static PyMethodDef methods[] = {
    METHOD(use_threads, "(address_of_gomp_parallel, threads)"),
    METHOD(bytes_to_cache_line, "(bytes)"),
    METHOD(multiply, "(out, left, right)"),
    METHOD(multiply_sparse, "(out, left, right)"),
    METHOD(count_ranges, "(depth, columns)"),
    METHOD(project,
           "([(weight, ranges, bias, down, up, scaling, dropout, seed, out, narrow)], inputs, added, in_integers)"),
    METHOD(project_backward, "([(... seed, grad, narrow, grad_down, grad_up)], inputs, grad_inputs, in_integers)"),
    METHOD(copy, "(target, source)"),
    METHOD(norm, "(out, inputs, gain, eps)"),
    METHOD(norm_backward, "(out, inputs, gain, eps, grad, added)"),
    METHOD(layer_norm, "(out, inputs, gain, eps, bias)"),
    METHOD(layer_norm_backward, "(out, inputs, gain, eps, grad)"),
    METHOD(rope, "(heads, cosines, sines, is_backward=False)"),
    METHOD(swiglu, "(out, gate, up)"),
    METHOD(swiglu_backward, "(grad, gate, up)"),
    METHOD(gelu, "(out, inputs)"),
    METHOD(gelu_backward, "(grad, inputs)"),
    METHOD(log_softmax, "(out, likeliest, logits)"),
    METHOD(cross_entropy, "(losses, likeliest, logits, starts, tokens, weights)"),
    METHOD(attend, "(out, log_sums, queries, keys, values, positions, subtree_ends, text_starts, bias, settings)"),
    METHOD(attend_backward, "(the arguments of attend, grad, grad_queries, grad_keys, grad_values)"),
    METHOD(attend_cached, "(out, queries, positions, settings, runs, spans, stores)"),
    METHOD(sum_of_squares, "([vector])"),
    METHOD(adamw, "([(weight, mean, square, step, grad)], lr, beta1, beta2, eps, decay, grad_factor)"),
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
    PyModule_AddIntMacro(module, WIDEST_HEAD);
    PyModule_AddIntConstant(module, "KEY_ROWS", KEY_ROWS);
    PyModule_AddIntMacro(module, LARGEST_VOCABULARY);
    return module;
}
