/* The recorder, and the reader's view of what it wrote. tests/cli has the reader's variants. */
#include "support/rig.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

typedef struct scratch {
    char path[64];
} scratch;

static scratch new_file(void)
{
    scratch file = {"/tmp/berth-test-XXXXXX"};
    assert_int_equal(close(mkstemp(file.path)), 0);
    return file;
}

static void assert_file_is(const scratch *file, const char *wanted)
{
    char text[512] = "";
    FILE *stream = fopen(file->path, "re");
    assert_true(stream != NULL && fread(text, 1, sizeof(text) - 1, stream) > 0 &&
                fclose(stream) == 0);
    assert_string_equal(text, wanted);
}

TEST(calls_are_recorded_and_read_back)
{
    const char *name = "a \"b\", c\n";
    scratch file = new_file();
    rig r = rig_on("sim", NULL);
    berth_recorder *recorder = NULL;
    berth_tag tag = 0;
    char *old = alloc_on(&r, 5, NULL);
    assert_ok(berth_tag_get(r.manager, name, &tag));
    assert_ok(berth_recorder_start(r.manager, file.path, &recorder));
    char *block = alloc_with(&r, 1000, WITH(.stream = r.a, .alignment = 4096, .tag = tag));
    assert_ok(berth_stream_wait(r.manager, r.b, r.a));
    assert_ok(berth_free_on(r.manager, block, r.b));
    assert_ok(berth_free(r.manager, old));
    assert_ok(berth_step(r.manager));
    void *refused = NULL;
    assert_fails(berth_alloc(r.manager, 2048 * GIB, NULL, &refused), BERTH_ERR_NO_MEMORY, "only");
    assert_ok(berth_recorder_stop(recorder));
    rig_close(&r);
    assert_file_is(&file, "op,id,size,stream,align,tag,thread\n"
                          "alloc,0,5,0,,,0\n"
                          "alloc,1,1000,1,4096,\"a \"\"b\"\", c\n\",0\n"
                          "wait,1,,2,,,0\n"
                          "use,1,,2,,,0\n"
                          "free,1,,,,,0\n"
                          "free,0,,,,,0\n"
                          "step,,,,,,0\n"
                          "alloc,2,2199023255552,0,,\"did not fit\",0\n"
                          "free,2,,,,,0\n");

    static const berth_trace_row wanted[] = {
        {.op = BERTH_TRACE_ALLOC, .bytes = 5, .line = 2},
        {.op = BERTH_TRACE_ALLOC, .slot = 1, .stream = 1, .bytes = 1000, .line = 3},
        {.op = BERTH_TRACE_WAIT, .stream = 2, .other = 1, .line = 5},
        {.op = BERTH_TRACE_USE, .slot = 1, .stream = 2, .bytes = 1000, .line = 6},
        {.op = BERTH_TRACE_FREE, .slot = 1, .stream = 1, .bytes = 1000, .line = 7},
        {.op = BERTH_TRACE_FREE, .bytes = 5, .line = 8},
        {.op = BERTH_TRACE_STEP, .line = 9},

    };
    berth_trace *trace = NULL;
    berth_trace_row row = {.struct_size = sizeof(row)};
    assert_ok(berth_trace_open(file.path, &trace));
    for (size_t i = 0; i < BERTH_COUNT(wanted); i++) {
        assert_ok(berth_trace_next(trace, &row));
        assert_int_equal(row.op, wanted[i].op);
        assert_int_equal(row.slot, wanted[i].slot);
        assert_int_equal(row.stream, wanted[i].stream);
        assert_int_equal(row.other, wanted[i].other);
        assert_int_equal(row.bytes, wanted[i].bytes);
        assert_int_equal(row.line, wanted[i].line);
        assert_int_equal(row.alignment, i == 1 ? 4096 : 0);
        assert_string_equal(row.tag, i == 1 ? name : "");
    }
    berth_trace_close(trace);
    unlink(file.path);
}

TEST(a_full_disk_is_reported_and_harms_no_allocation)
{
    rig r = rig_on("sim", NULL);
    berth_recorder *recorder = NULL;
    assert_fails(berth_recorder_start(r.manager, "/dev/null/trace.csv", &recorder), BERTH_ERR_IO,
                 "Not a directory");
    assert_ok(berth_recorder_start(r.manager, "/dev/full", &recorder));
    for (int i = 0; i < 10000; i++) {
        assert_ok(berth_free(r.manager, alloc_on(&r, 1, r.a)));
    }
    assert_fails(berth_recorder_stop(recorder), BERTH_ERR_IO, "/dev/full: No space left");
    rig_close(&r);
}

TEST(a_forked_child_writes_nothing)
{
    scratch file = new_file();
    rig r = rig_on("host", NULL);
    berth_recorder *recorder = NULL;
    assert_ok(berth_recorder_start(r.manager, file.path, &recorder));
    alloc_on(&r, 5, NULL);
    pid_t child = fork();
    if (child == 0) {
        _exit(berth_step(r.manager) != BERTH_OK || berth_recorder_stop(recorder) != BERTH_OK);
    }
    int status = -1;
    assert_int_equal(waitpid(child, &status, 0), child);
    assert_int_equal(status, 0);
    assert_ok(berth_recorder_stop(recorder));
    assert_file_is(&file, "op,id,size,stream,align,tag,thread\nalloc,0,5,0,,,0\n");
    unlink(file.path);
    rig_close(&r);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(calls_are_recorded_and_read_back),
        cmocka_unit_test(a_full_disk_is_reported_and_harms_no_allocation),
        cmocka_unit_test(a_forked_child_writes_nothing),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
