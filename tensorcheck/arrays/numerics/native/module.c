/* Python's view of the kernels. twin.py has a NumPy function of the same name and contract for each. */
#define PY_SSIZE_T_CLEAN
#include <Python.h>

#include "cpu.h"
#include "formats.h"
#include "scan.h"
#include "convert.h"
#include "compare.h"
#include "ggml.h"
#include "layout.h"
#include "lines.h"
#include "peak.h"
#include "rounding.h"
#include "slices.h"
#include "tally.h"

COMPILE(scan, (const char *x, size_t n, const Layout *layout, Scan *out), (x, n, layout, out))
COMPILE(widen, (const void *x, f32 *out, size_t n, const Layout *layout), (x, out, n, layout))
COMPILE(narrow, (const u32 *x, void *out, size_t n, const Layout *layout, uint32_t beyond, size_t *overflows),
        (x, out, n, layout, beyond, overflows))
COMPILE(multiply, (const f32 *x, f32 *out, size_t n, double factor), (x, out, n, factor))
COMPILE(compare, (const f32 *a, const f32 *b, size_t n, const Tolerance *t, Comparison *out), (a, b, n, t, out))
COMPILE(dequantize, (const u8 *codes, f32 *out, const Quantization *q), (codes, out, q))
COMPILE(peak, (const void *x, size_t bytes, int width, uint64_t *out), (x, bytes, width, out))
COMPILE(slices, (const char *x, size_t rows, size_t width, int axis, const Layout *layout, f64 *table),
        (x, rows, width, axis, layout, table))
COMPILE(line_squares, (const f32 *x, size_t rows, size_t width, f64 *of_rows, f64 *of_columns),
        (x, rows, width, of_rows, of_columns))
COMPILE(tally, (const void *x, size_t n, int width, u32 *counts), (x, n, width, counts))
COMPILE(rescale, (const char *x, char *out, const Scaling *s, const Layout *layout), (x, out, s, layout))
COMPILE(loss, (const f32 *x, size_t n, const Layout *layout, double scale, Loss *out), (x, n, layout, scale, out))
COMPILE(moduli, (const void *x, f64 *out, size_t n, int bits, size_t *odd), (x, out, n, bits, odd))
COMPILE(ggml, (const u8 *x, f32 *out, size_t n, int bytes), (x, out, n, bytes))
COMPILE(transpose, (const char *x, char *out, size_t rows, size_t width, int size), (x, out, rows, width, size))
COMPILE(unshuffle, (const u8 *x, u8 *out, size_t n, int size), (x, out, n, size))

/* On a small block, handing the GIL over would cost more than the work. */
#define RUN(name, bytes, arguments) { \
    PyThreadState *state = (bytes) > 32768 ? PyEval_SaveThread() : NULL; \
    WITH_SUBNORMALS(name##_at[level] arguments); \
    if (state) PyEval_RestoreThread(state); \
}

#define LAYOUT_FORMAT "(CiiiKKK)"
#define LAYOUT_FIELDS(l) &l.kind, &l.bits, &l.mantissa, &l.bias, &l.largest, &l.inf, &l.nan

/* Releases both buffers, and sets ValueError if their sizes did not match. */
static int release(Py_buffer *a, Py_buffer *b, int fitted) {
    PyBuffer_Release(a), PyBuffer_Release(b);
    if (!fitted) PyErr_SetString(PyExc_ValueError, "the buffers' sizes do not match");
    return fitted;
}

static PyObject *py_scan(PyObject *self, PyObject *args) {
    Py_buffer x;
    Layout layout;
    Scan s;
    if (!PyArg_ParseTuple(args, "y*" LAYOUT_FORMAT, &x, LAYOUT_FIELDS(layout))) return NULL;
    RUN(scan, x.len, (x.buf, x.len / item_size(&layout), &layout, &s));
    PyBuffer_Release(&x);
    Moments m = s.moments;
#define RESULT(extremes, low, high) \
    Py_BuildValue("LLLLLL" extremes "dddd", (long long)m.count, s.nan, s.posinf, s.neginf, s.zeros, s.subnormal, \
                  low, high, m.pivot, m.offset, m.deviation, m.squares)
    if (layout.kind == 'f' || !m.count) return RESULT("dd", s.low, s.high);
    if (layout.kind == 'i') return RESULT("LL", (long long)s.low_int, (long long)s.high_int);
    return RESULT("KK", (unsigned long long)s.low_int, (unsigned long long)s.high_int);
}

static PyObject *py_widen(PyObject *self, PyObject *args) {
    Py_buffer x, out;
    Layout layout;
    if (!PyArg_ParseTuple(args, "y*w*" LAYOUT_FORMAT, &x, &out, LAYOUT_FIELDS(layout))) return NULL;
    int fits = out.len / 4 * item_size(&layout) == x.len;
    if (fits) RUN(widen, out.len, (x.buf, out.buf, out.len / 4, &layout));
    return release(&x, &out, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_narrow(PyObject *self, PyObject *args) {
    Py_buffer x, out;
    Layout layout;
    unsigned beyond;
    size_t overflows = 0;
    if (!PyArg_ParseTuple(args, "y*w*" LAYOUT_FORMAT "I", &x, &out, LAYOUT_FIELDS(layout), &beyond)) return NULL;
    int fits = x.len / 4 * item_size(&layout) == out.len;
    if (fits) RUN(narrow, x.len, (x.buf, out.buf, x.len / 4, &layout, beyond, &overflows));
    return release(&x, &out, fits) ? PyLong_FromSize_t(overflows) : NULL;
}

static PyObject *py_multiply(PyObject *self, PyObject *args) {
    Py_buffer x, out;
    double factor;
    if (!PyArg_ParseTuple(args, "y*w*d", &x, &out, &factor)) return NULL;
    int fits = x.len == out.len;
    if (fits) RUN(multiply, x.len, (x.buf, out.buf, x.len / 4, factor));
    return release(&x, &out, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_unshuffle(PyObject *self, PyObject *args) {
    Py_buffer x, out;
    int size;
    if (!PyArg_ParseTuple(args, "y*w*i", &x, &out, &size)) return NULL;
    int fits = size > 0 && x.len == out.len && x.len % size == 0;
    if (fits) RUN(unshuffle, x.len, (x.buf, out.buf, x.len / size, size));
    return release(&x, &out, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_dequantize(PyObject *self, PyObject *args) {
    Py_buffer codes, out, table, scales, zeros;
    Py_ssize_t width, group;
    if (!PyArg_ParseTuple(args, "y*w*y*y*y*nn", &codes, &out, &table, &scales, &zeros, &width, &group)) return NULL;
    Quantization q = {table.buf, scales.buf, zeros.len ? zeros.buf : NULL, .width = width, .group = group};
    q.per_byte = (int)(table.len / (256 * 4));
    int fits = q.per_byte > 0 && width > 0 && group > 0 && width % q.per_byte == 0 && out.len / 4 >= width;
    if (fits) q.rows = out.len / 4 / width, q.groups = scales.len / 4 / q.rows;
    fits = fits && codes.len * q.per_byte * 4 == out.len && (!zeros.len || zeros.len == scales.len);
    if (fits) RUN(dequantize, out.len, (codes.buf, out.buf, &q));
    PyBuffer_Release(&table), PyBuffer_Release(&scales), PyBuffer_Release(&zeros);
    return release(&codes, &out, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_compare(PyObject *self, PyObject *args) {
    Py_buffer a, b;
    Tolerance t;
    Comparison c = {0};
    if (!PyArg_ParseTuple(args, "y*y*(dddd)", &a, &b, &t.rtol, &t.atol, &t.rounding, &t.least_rounding)) return NULL;
    int fits = a.len == b.len;
    if (fits) RUN(compare, a.len, (a.buf, b.buf, a.len / 4, &t, &c));
    if (!release(&a, &b, fits)) return NULL;
    return Py_BuildValue("LLLLd", c.over, c.first_over, c.most_absolute, c.most_relative, c.squares);
}

static PyObject *py_slices(PyObject *self, PyObject *args) {
    Py_buffer x, table;
    Py_ssize_t width;
    int axis;
    Layout layout;
    if (!PyArg_ParseTuple(args, "y*w*ni" LAYOUT_FORMAT, &x, &table, &width, &axis, LAYOUT_FIELDS(layout))) return NULL;
    Py_ssize_t rows = width > 0 && (layout.bits == 32 || layout.bits == 64) ? x.len / item_size(&layout) / width : 0;
    int fits = rows > 0 && table.len == (axis ? width : rows) * FIGURES * 8;
    if (fits) RUN(slices, x.len, (x.buf, rows, width, axis, &layout, table.buf));
    return release(&x, &table, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_line_squares(PyObject *self, PyObject *args) {
    Py_buffer x, rows, columns;
    if (!PyArg_ParseTuple(args, "y*w*w*", &x, &rows, &columns)) return NULL;
    int fits = x.len / 4 == (rows.len / 8) * (columns.len / 8);
    if (fits) RUN(line_squares, x.len, (x.buf, rows.len / 8, columns.len / 8, rows.buf, columns.buf));
    PyBuffer_Release(&columns);
    return release(&x, &rows, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_tally(PyObject *self, PyObject *args) {
    Py_buffer x, counts;
    int width;
    if (!PyArg_ParseTuple(args, "y*w*i", &x, &counts, &width)) return NULL;
    int fits = (width == 1 || width == 2 || width == 4) && counts.len == 4 * (width == 1 ? 256 : PATTERNS);
    if (fits) RUN(tally, x.len, (x.buf, x.len / width, width, counts.buf));
    return release(&x, &counts, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_rescale(PyObject *self, PyObject *args) {
    Py_buffer x, out, factors, squares;
    Py_ssize_t width;
    int axis;
    Layout layout;
    if (!PyArg_ParseTuple(args, "y*w*y*w*ni" LAYOUT_FORMAT, &x, &out, &factors, &squares, &width, &axis, LAYOUT_FIELDS(layout)))
        return NULL;
    Scaling s = {factors.buf, squares.len ? squares.buf : NULL, width > 0 ? x.len / item_size(&layout) / width : 0, width, axis};
    int fits = x.len == out.len && factors.len == 8 * (Py_ssize_t)(axis ? s.width : s.rows) && (!squares.len || squares.len == factors.len);
    if (fits) RUN(rescale, x.len, (x.buf, out.buf, &s, &layout));
    PyBuffer_Release(&factors), PyBuffer_Release(&squares);
    return release(&x, &out, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_loss(PyObject *self, PyObject *args) {
    Py_buffer x;
    Layout layout;
    double scale;
    Loss lost;
    if (!PyArg_ParseTuple(args, "y*" LAYOUT_FORMAT "d", &x, LAYOUT_FIELDS(layout), &scale)) return NULL;
    RUN(loss, x.len, (x.buf, x.len / 4, &layout, scale, &lost));
    PyBuffer_Release(&x);
    return Py_BuildValue("LLdd", lost.overflows, lost.flushed, lost.squares, lost.largest);
}

static PyObject *py_moduli(PyObject *self, PyObject *args) {
    Py_buffer x, out;
    size_t odd = 0;
    if (!PyArg_ParseTuple(args, "y*w*", &x, &out)) return NULL;
    int fits = x.len == out.len || x.len == 2 * out.len;
    if (fits) RUN(moduli, x.len, (x.buf, out.buf, out.len / 8, x.len == out.len ? 32 : 64, &odd));
    return release(&x, &out, fits) ? PyLong_FromSize_t(odd) : NULL;
}

static PyObject *py_ggml(PyObject *self, PyObject *args) {
    Py_buffer x, out;
    int bytes;
    if (!PyArg_ParseTuple(args, "y*w*i", &x, &out, &bytes)) return NULL;
    int fits = ggml_values(bytes) && x.len / bytes * ggml_values(bytes) * 4 == out.len;
    if (fits) RUN(ggml, out.len, (x.buf, out.buf, x.len / bytes, bytes));
    return release(&x, &out, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_transpose(PyObject *self, PyObject *args) {
    Py_buffer x, out;
    Py_ssize_t width;
    int size;
    if (!PyArg_ParseTuple(args, "y*w*ni", &x, &out, &width, &size)) return NULL;
    int fits = x.len == out.len && width > 0 && size > 0 && size <= 16;
    if (fits) RUN(transpose, x.len, (x.buf, out.buf, x.len / size / width, width, size));
    return release(&x, &out, fits) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *py_gather(PyObject *self, PyObject *args) {
    Py_buffer offsets, out;
    int descriptor;
    size_t done = 0;
    if (!PyArg_ParseTuple(args, "iy*w*", &descriptor, &offsets, &out)) return NULL;
    const size_t count = offsets.len / 8;
    Py_BEGIN_ALLOW_THREADS
    if (count) done = gather(descriptor, offsets.buf, count, out.buf, out.len / count);
    Py_END_ALLOW_THREADS
    release(&offsets, &out, 1);
    return PyLong_FromSize_t(done);
}

/* Takes a raw address, since making a buffer from a framework's tensor costs more than reading the values. */
static PyObject *py_peak(PyObject *self, PyObject *args) {
    unsigned long long address;
    Py_ssize_t bytes;
    int width;
    uint64_t top = 0;
    if (!PyArg_ParseTuple(args, "Kni", &address, &bytes, &width)) return NULL;
    if (address) RUN(peak, bytes, ((const void *)(uintptr_t)address, bytes, width, &top));
    return PyLong_FromUnsignedLongLong(top);
}

static PyObject *py_peak_of(PyObject *self, PyObject *args) {
    Py_buffer x;
    int width;
    uint64_t top = 0;
    if (!PyArg_ParseTuple(args, "y*i", &x, &width)) return NULL;
    RUN(peak, x.len, (x.buf, x.len, width, &top));
    PyBuffer_Release(&x);
    return PyLong_FromUnsignedLongLong(top);
}

/* This is in C so that no frame of ours stands between a traced program and what it calls. Tracebacks, warnings and
   functions that look at their caller, such as DataFrame.query, would see it. */
static PyObject *py_call_then(PyObject *self, PyObject *args, PyObject *keywords) {
    PyObject *function = PyTuple_GetItem(args, 2), *outcome = NULL;
    PyObject *arguments = function ? PyTuple_GetSlice(args, 3, PY_SSIZE_T_MAX) : NULL;
    PyObject *result = arguments ? PyObject_Call(function, arguments, keywords) : NULL;
    if (result)
        outcome = PyObject_CallFunctionObjArgs(PyTuple_GetItem(args, 0), result, PyTuple_GetItem(args, 1), function,
                                               arguments, keywords ? keywords : Py_None, NULL);
    Py_XDECREF(result);
    Py_XDECREF(arguments);
    return outcome;
}

/* Names the instruction set in use. An argument caps it, so that tests reach every build on one CPU. */
static PyObject *py_instruction_set(PyObject *self, PyObject *args) {
    int cap = level;
    if (!PyArg_ParseTuple(args, "|i", &cap)) return NULL;
    level = MAX(0, MIN(cap, best_level));
    return PyUnicode_FromString(LEVELS[level]);
}

#define METHOD(name) {#name, py_##name, METH_VARARGS, NULL}
static PyMethodDef methods[] = {
    METHOD(scan), METHOD(widen), METHOD(narrow), METHOD(multiply), METHOD(unshuffle), METHOD(compare),
    METHOD(dequantize), METHOD(peak), METHOD(slices), METHOD(tally), METHOD(rescale), METHOD(loss),
    METHOD(moduli), METHOD(ggml), METHOD(transpose), METHOD(gather), METHOD(instruction_set), METHOD(peak_of),
    METHOD(line_squares),
    {"call_then", (PyCFunction)(void (*)(void))py_call_then, METH_VARARGS | METH_KEYWORDS, NULL}, {NULL},
};
static struct PyModuleDef module = {PyModuleDef_HEAD_INIT, "_native", NULL, -1, methods};

PyMODINIT_FUNC PyInit__native(void) {
    level = best_level = detect_level();
    return PyModule_Create(&module);
}
