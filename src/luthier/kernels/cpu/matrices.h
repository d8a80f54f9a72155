/* Views of matrices, and the threads that work on them. */

#include <stdatomic.h>

typedef struct {
    char *data;
    long rows, columns;
    long row_step, column_step; /* In bytes. One of them is the size of a number. */
    Type type;
} Matrix;

INLINE char *at(Matrix matrix, long row, long column) {
    return matrix.data + row * matrix.row_step + column * matrix.column_step;
}

INLINE Matrix dense(void *data, long rows, long columns, Type type) {
    return (Matrix){data, rows, columns, columns * size_of(type), size_of(type), type};
}

/* A part of at most that many rows and columns. */
INLINE Matrix part(Matrix matrix, long row, long rows, long column, long columns) {
    matrix.data = at(matrix, row, column);
    matrix.rows = smaller(rows, matrix.rows - row);
    matrix.columns = smaller(columns, matrix.columns - column);
    return matrix;
}

INLINE Matrix transposed(Matrix matrix) {
    return (Matrix){matrix.data, matrix.columns, matrix.rows, matrix.column_step, matrix.row_step, matrix.type};
}

INLINE bool is_by_rows(Matrix matrix) { return matrix.column_step == size_of(matrix.type); }

/* These two are for a matrix that is stored by rows. */
INLINE Floats read_lanes(Matrix matrix, long row, long column) {
    return load(at(matrix, row, column), matrix.type, matrix.columns - column);
}

INLINE void write_lanes(Matrix matrix, long row, long column, Floats values) {
    store(at(matrix, row, column), matrix.type, matrix.columns - column, values);
}

INLINE float number_at(Matrix matrix, long row, long column) {
    return load(at(matrix, row, column), matrix.type, 1)[0];
}

/* Runs the statement on each vector of a row, where GET and PUT read and write it. They use the caller's `row` and
   `type`. The statement is compiled twice, so that only the row's last vector has to ask how long it is. */
#define ALONG(matrix, ...)                                                                               \
    do {                                                                                                 \
        long column = 0;                                                                                 \
        for (const long count = LANES; column + count <= (matrix).columns; column += LANES) __VA_ARGS__; \
        const long count = (matrix).columns - column;                                                    \
        if (count) __VA_ARGS__;                                                                          \
    } while (0)
#define GET_AS(type, matrix) load(at(matrix, row, 0) + column * size_of(type), type, count)
#define GET(matrix) GET_AS(type, matrix)
#define PUT(matrix, values) store(at(matrix, row, 0) + column * size_of(type), type, count, values)

/* Threads. They are those of torch's OpenMP runtime, since a second pool would fight torch's for the cores. No result
   depends on which thread takes a task. The GIL is held throughout, so one call at a time uses the workspaces. */

#define WORKSPACE_BYTES (1 << 20)

typedef void Task(const void *job, long number, char *workspace);
typedef void StartTeam(void (*work)(void *), void *argument, unsigned threads, unsigned flags);

static struct {
    StartTeam *start;
    long threads;
    char *workspaces;
} team;

typedef struct {
    Task *task;
    const void *job;
    long count;
    atomic_long taken, workers;
} Tasks;

static void take_tasks(void *argument) {
    Tasks *tasks = argument;
    char *workspace = team.workspaces + atomic_fetch_add(&tasks->workers, 1) * WORKSPACE_BYTES;
    for (long number; (number = atomic_fetch_add(&tasks->taken, 1)) < tasks->count;)
        tasks->task(tasks->job, number, workspace);
}

static void run_tasks(Task *task, const void *job, long count) {
    Tasks tasks = {task, job, count, 0, 0};
    if (count > 1 && team.threads > 1) team.start(take_tasks, &tasks, team.threads, 0);
    else take_tasks(&tasks);
}

INLINE void *take_room(char **workspace, long bytes) {
    void *room = *workspace;
    *workspace += pieces_of(bytes, 64) * 64;
    return room;
}

/* Work on one row at a time, shared among the threads unless there is too little of it. */
typedef void RowTask(const void *job, long row, char *workspace);

/* Defines a RowTask whose body has the job as `own`, and is compiled for each `type` of that job's matrix. */
#define ROW_TASK(name, Job, matrix)                                             \
    INLINE void name##_as(Type type, const Job own, long row, char *workspace); \
    static void name(const void *job, long row, char *workspace) {              \
        const Job *own = job;                                                   \
        if (own->matrix.type == FP32) name##_as(FP32, *own, row, workspace);    \
        else name##_as(BF16, *own, row, workspace);                             \
    }                                                                           \
    INLINE void name##_as(Type type, const Job own, long row, char *workspace)

typedef struct {
    RowTask *task;
    const void *job;
    long rows, shares;
} Rows;

static void take_rows(const void *job, long share, char *workspace) {
    const Rows *rows = job;
    long end = rows->rows * (share + 1) / rows->shares;
    for (long row = rows->rows * share / rows->shares; row < end; row++) rows->task(rows->job, row, workspace);
}

static void run_rows(RowTask *task, const void *job, long count, long numbers_per_row) {
    Rows rows = {task, job, count, smaller(4 * team.threads, pieces_of(count * numbers_per_row, 32768))};
    run_tasks(take_rows, &rows, rows.shares);
}
