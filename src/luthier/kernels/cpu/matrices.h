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
    Rows rows = {task, job, count, smaller(team.threads, pieces_of(count * numbers_per_row, 16384))};
    run_tasks(take_rows, &rows, rows.shares);
}
