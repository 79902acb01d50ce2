import gzip
import subprocess
import sys

import pytest

from tuner.errors import BadInputError
from tuner.inputs import arguments, job, read_inputs, suites
from tuner.inputs.lines import Lines
from tuner.workloads.workload import Request, parse_workload

SMALL, WIDE = "matmul:m=8,n=16,k=1024,dtype=float32", "matmul:m=8,n=64,k=32,dtype=float16"
TABLE = "name,op,m,n,k,dtype,count\nup,matmul,8,16,1024,float32,3\ndown,matmul,8,64,32,float16,1\n"
TOML_TABLE = '[[workload]]\nop = "matmul"\nm = 8\nn = 16\n'


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(name, content, device_kind="cpu"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_inputs([name], device_kind)

    return read


def counts(found):
    return [(request.workload.text, request.count) for request in found.requests]


def test_duplicates_merge_in_the_order_first_seen(tmp_path):
    path = tmp_path / "list.txt"
    path.write_text(f"{WIDE}\n{SMALL} count=4\n")
    direct = "MatMul: k=1024, n=16, m=8"
    found = read_inputs([path, direct, parse_workload(SMALL), Request(parse_workload(SMALL), 10)], "cpu")
    assert counts(found) == [(WIDE, 1), (SMALL, 16)]
    assert [request.origin for request in found.requests] == [f"{path}:1", ""]


@pytest.mark.parametrize(
    "content",
    [
        TABLE,
        "\ufeff" + TABLE.replace("\n", "\r\n"),
        TABLE.replace("\n", "\r"),
        TABLE.replace(",", ";").replace("1024", "1024,0"),
        TABLE.replace(",", "\t"),
        TABLE.replace(",", " , "),
        TABLE.upper(),
        TABLE.replace("1024", "1.024E+03").replace("64", "6.400000000000000000e+01").replace("up", "1E+05"),
        TABLE.replace(",", ";").replace("16;1024", "1,60E+01;1,024E+03"),
        TABLE.replace("\n", ",,\n,,,,,,,,\n\n"),
        'Shapes, "final",,\n\nexported on Monday\n' + TABLE,
        TABLE.replace("1024", "1024.0").replace("up", '"up, twice\nover"'),
        TABLE.replace("down", TABLE.split("\n")[0] + "\ndown"),
        "m,n,k,dtype,count,bias\n8,16,1024,,3,0.0\n8,64,32,fp16,,\n",
        TABLE.replace("up,", "# a comment\n#1 up,"),
        "M,N,K,DType,Count,Notes\n8,16,1024,,3,slow\n8,64,32,fp16,,\n",
        f'workload,count\n"{SMALL}",3\n"{WIDE}",\n',
        f'workload,count,model\n"{SMALL}",3,a\n"{WIDE}",,b\n',
        "# columns: name, op, m, n, k\n" + TABLE,
        ",m,n,k,dtype,count\n0,8,16,1024,,3\n1,8,64,32,fp16,1\n",
        "#,m,n,k,dtype,count\n1,8,16,1024,,3\n2,8,64,32,fp16,1\n",
        f"# fields: op, m, n, k\n{SMALL} count=3\n{WIDE}\n",
        f"# a text list\n{SMALL}\tCOUNT = 3  # up\n\n  {WIDE}\n",
    ],
)
def test_a_table_as_people_save_it(read, content):
    assert counts(read("shapes.csv", content)) == [(SMALL, 3), (WIDE, 1)]


@pytest.mark.parametrize(
    ("start", "empty", "end"),
    [
        *((TABLE, empty, "last,matmul,1,1,1,,\n") for empty in ("\n", "\r\n", " \t\n", ",,,\n", '"",""\n', "# no,,\n")),
        *((f"{SMALL}\n{WIDE}\n\n", empty, "matmul:m=1,n=1,k=1") for empty in ("\n", "\r", " # no\n")),
    ],
)
def test_empty_lines_are_counted_but_not_read_one_by_one(read, monkeypatch, start, empty, end):
    taken, take = [], Lines.__next__
    monkeypatch.setattr(Lines, "__next__", lambda lines: taken.append(None) or take(lines))
    assert read("a.csv", start + empty * 100_000 + end).requests[-1].origin == "a.csv:100004"
    assert len(taken) < 1000


def test_a_quoted_cell_keeps_its_empty_lines(read):
    assert read("a.csv", TABLE.replace("up", '"up\n\n# and over"')).requests[0].label.split() == [
        "up",
        "#",
        "and",
        "over",
    ]


def test_operators_share_a_table(read):
    found = read("shapes", "name,op,m,n,k,rows,cols\n\na,matmul,1,2,3,,\nb,softmax,,,,4,5\n", "cuda")
    assert [(request.workload.text, request.label, request.origin) for request in found.requests] == [
        ("matmul:m=1,n=2,k=3,dtype=bfloat16", "a", "shapes:3"),
        ("softmax:rows=4,cols=5,dtype=bfloat16", "b", "shapes:4"),
    ]


def test_the_columns_imply_the_operator_that_has_most_of_them(read):
    assert counts(read("a.csv", "groups,m,n,k\n2,8,4,4\n")) == [
        ("grouped_matmul:groups=2,m=8,n=4,k=4,dtype=float32", 1)
    ]


def test_a_foreign_column_is_reported_and_left_out(read):
    found = read("a.csv", "m,n,k,TFLOPS\n8,16,1024,3.5\n")
    assert counts(found) == [(SMALL, 1)]
    assert found.skipped == ["a.csv:1: the column 'tflops', which is no field"]


@pytest.mark.parametrize(
    ("table", "fields"),
    [
        ("B,M,N,K\n4,8,16,32", "batch=4,dtype=float32"),
        ("M,N,K,bias,dtype,outdtype\n8,16,32,False,torch.bfloat16,torch.bfloat16", "dtype=bfloat16"),
        ("M,N,K,dtype,outdtype\n8,16,32,torch.float8_e4m3fn,half", "weights=float8,inputs=float8,dtype=float16"),
        ("M,N,K,outdtype\n8,16,32,bf16", "dtype=bfloat16"),
        ("M,N,K,q_dtype_w\n8,16,32,torch.int8", "weights=int8,dtype=float32"),
    ],
)
def test_other_tuners_names_for_columns_are_read(read, table, fields):
    found = read("a.csv", f"{table}\n{table}\n")
    assert (counts(found), found.skipped) == ([(f"matmul:m=8,n=16,k=32,{fields}", 2)], [])


def test_toml_lists_multiply_out(read):
    found = read("job.toml", f'trials = 7\nTime = "2m"\n\n{TOML_TABLE}k = [1, 2.0]\nbias = [false, true]\ncount = 5\n')
    texts = [f"matmul:m=8,n=16,k={k}{bias},dtype=float32" for k in (1, 2) for bias in ("", ",bias=true")]
    assert counts(found) == [(text, 5) for text in texts]
    assert (found.trials, found.time_s, found.requests[0].origin) == (7, 120, "job.toml:4")


def test_a_list_of_notes_leaves_the_count_alone(read):
    assert counts(read("job.toml", f'{TOML_TABLE}k = 1024\ncount = 5\nnotes = ["a", "b"]')) == [(SMALL, 5)]


def test_two_jobs_must_agree_on_their_budget(read):
    for trials in (5, 6):
        read(f"{trials}.toml", f"trials = {trials}\n{TOML_TABLE}k = 1")
    with pytest.raises(BadInputError, match=r"6\.toml: an earlier file gives another trials"):
        read_inputs(["5.toml", "6.toml"], "cpu")


def test_tunableop_rows_are_column_major(read):
    found = read(
        "results0.csv",
        """Validator,PT_VERSION,2.11.0
        GemmTunableOp_Half_TN,tn_30_20_10,Default,0.01
        GemmAndBiasTunableOp_BFloat16_TN,tn_30_20_10_ld_10_10_30,Default,inf
        GemmTunableOp_tf32_NT,nt_30_20_10_ld_30_20_30
        GemmStridedBatchedTunableOp_float_NN,nn_30_20_10_B_4_ld_30_10_30
        GemmTunableOp_Half_TN,tn_30_1_10_ld_10_4096_30
        GemmTunableOp_Half_TN,tn_30_20_10_ld_10_20_30
        ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_BFloat16_TN,tn_32_16_64_ld_64_64_32_rw_0_bias_None
        ScaledGemmTunableOp_Float8_e4m3fn_Float8_e4m3fn_Half_TN,tn_32_16_64_ld_64_64_32_rw_1_bias_Half,Default,0.1
        ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_Half_TN,tn_32_16_64_ld_64_64_32
        HipblasltTunableOp_Half_TN,tn_30_20_10
        GemmTunableOp_Half_TN,tn_30_20_10_ld_10_9_30
        GemmTunableOp_c10::complex<float>_NN,nn_3_2_1
        #GemmTunableOp_Half_TN,tn_30_20_10
        GemmTunableOp_Half_TN,tn_30_20_10_ld_10_10_30""",
    )
    assert counts(found) == [
        ("matmul:m=20,n=30,k=10,dtype=float16", 3),
        ("matmul:m=20,n=30,k=10,bias=true,dtype=bfloat16", 1),
        ("matmul:m=20,n=30,k=10,layout=tn,tf32=true,dtype=float32", 1),
        ("matmul:m=20,n=30,k=10,batch=4,layout=nn,dtype=float32", 1),
        ("matmul:m=1,n=30,k=10,dtype=float16", 1),
        ("matmul:m=16,n=32,k=64,weights=float8,inputs=float8,scaling=tensor,dtype=bfloat16", 1),
        ("matmul:m=16,n=32,k=64,bias=true,weights=float8,inputs=float8,dtype=float16", 1),
    ]
    assert [line.split()[:2] for line in found.skipped] == [
        ["results0.csv:10:", "operands"],
        ["results0.csv:11:", "no"],
        ["results0.csv:12:", "a"],
        ["results0.csv:13:", "dtype"],
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", TABLE.replace("1024", "1.024"), r"a\.csv:2: matmul: k must be a whole number"),
        ("a.csv", TABLE.replace(",", ";").replace("1024", "1,024"), r"a\.csv:2: .*'1,024'"),
        ("a.csv", TABLE.replace("1024", "1,024"), r"a\.csv:2: the row has 8 cells"),
        ("a.csv", TABLE.replace("1024", "2**10"), r"a\.csv:2: .*'2\*\*10'"),
        ("a.csv", TABLE[:-12], r"a\.csv:3: the row has 5 cells"),
        ("a.csv", TABLE.replace("dtype", "dtpye"), r"a\.csv:1: unknown column 'dtpye': did you mean 'dtype'"),
        ("a.csv", "B,M,N,K,batch\n1,2,3,4,5\n", "column batch is given twice"),
        ("a.csv", "M,N,K,acc_dtype\n1,2,3,half\n", "'acc_dtype' holds a type"),
        ("a.csv", "M,N,K,dtype,outdtype\n1,2,3,half,float\n", "weights must be int8, int4, float8 or the dtype"),
        ("a.csv", "M,N,K,q_dtype_w\n1,2,3,torch.float8_e4m3fnuz\n", "weights must be .* not 'torch.float8_e4m3fnuz'"),
        ("a.csv", TABLE.replace(",n,", ",m,"), "column m is given twice"),
        ("a.csv", TABLE.replace(",3\n", ",0\n"), r"a\.csv:2: count must be"),
        ("a.csv", 'm,n,k,name\n1,2,3,"a\n4,5,6,b\n', r"a\.csv:2: a quote opens here"),
        ("a.csv", 'm,name,n,k\n1,a,2,3\n4,",5,6\n7,",8,9\n', r"a\.csv:3: a quote opens here"),
        ("a.csv", 'GemmTunableOp_float_NN,nn_4_4_4,"a\nGemmTunableOp_float_NN,nn_8_4_4', "a quote opens here"),
        ("a.csv", TABLE.replace("down", "# down"), r"a\.csv:3: '# down' may be a label or a comment"),
        ("a.csv", ",m,n,k\nup,1,2,3\n", "'up' is in a column with no name"),
        ("a.csv", "rows,cols\n1,2\n", "add an op column: these columns fit softmax and layer_norm"),
        ("a.csv", "8,16,32\n", "expected a header"),
        ("a.csv", "op,m,n,k\n", "holds no workloads"),
        ("a.csv", TABLE.encode("utf-16"), "save the file as UTF-8"),
        ("a.csv", "GemmTunableOp_float_NN,nn_4_4\n", r"a\.csv:1: expected sizes such as"),
        ("a.csv", "GemmTunableOp_float_NN,tn_4_4_4\n", "the signature says nn"),
        ("a.csv", "GemmTunableOp_float_NN,nn_4_4_4_ld_3_4_4\n", r"nothing can be tuned: a\.csv:1: a leading"),
        ("a.csv", TABLE.replace("1024", "1.02E+03"), r"a\.csv:2: k is 1\.02E\+03, which may have been rounded"),
        ("a.csv", TABLE.replace("1024", "1.0245E+03"), "k must be a whole number"),
        ("a.txt", f"{SMALL}\n\nmatmul:m=1\n", r"a\.txt:3: matmul needs n, k"),
        ("a.txt", " \n", "holds no workloads"),
        ("a.toml", "[[workload]\n", r"a\.toml: not valid TOML: .*line 1"),
        ("a.toml", "trails = 4\n", "did you mean 'trials'"),
        ("a.toml", "trials = true\n", "trials must be a whole number"),
        ("a.toml", 'time = "soon"\n', r"a\.toml: time: 'soon' is not"),
        ("a.toml", TOML_TABLE + 'k = [1, 2]\nname = ["a", "b"]\n', r"a\.toml:1: name must be one value"),
        ("a.toml", TOML_TABLE + "k = []\n", r"a\.toml:1: k must be a value or a list"),
        ("a.toml", TOML_TABLE + "k = 1\ntrials = 3\n", "trials belongs above"),
        ("a.toml", "[[workload]]\n" + "".join(f"{x} = {list(range(999))}\n" for x in "mnk"), "limit of 1,000,000"),
        ("a.json", '{"traceEvents": [\n', r"a\.json:2: not valid JSON"),
        ("a.json", '{"a": 1}', "no traceEvents"),
        ("a.json.gz", gzip.compress(b"{}" * 99, mtime=0)[:-9], "cannot be read"),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_a_bad_file_is_refused_with_its_cause(read, name, content, message):
    with pytest.raises(BadInputError, match=message):
        read(name, content)


def test_limits_hold_after_unzipping_and_for_lists(read, monkeypatch):
    monkeypatch.setattr(arguments, "MAX_TRACE_BYTES", 1 << 20)
    with pytest.raises(BadInputError, match=r"larger than the limit of 1\.0 MB"):
        read("large.json.gz", gzip.compress(bytes(3 << 20)))
    monkeypatch.setattr(job, "MAX_WORKLOADS", 1)
    for name, content in (("a.csv", TABLE), ("a.txt", f"{SMALL}\n{WIDE}")):
        with pytest.raises(BadInputError, match="2 workloads are more than the limit"):
            read(name, content)


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("shaeps.csv", r"shaeps\.csv: no such file$"),
        ("runs/lr=3/trace_12:30.json", "no such file"),
        ("shapes", "shapes: no such file"),
        ("matmull:m=1,n=1,k=1", "did you mean 'matmul'"),
        ("matmul", "needs m, n, k"),
        (".", "cannot be read: Is a directory"),
        ("suite:../nothing", "unknown suite"),
        (7, "expected a workload"),
    ],
)
def test_a_mistyped_argument_is_told_apart(argument, message):
    with pytest.raises(BadInputError, match=message):
        read_inputs([argument], "cpu")


def test_a_suite_is_found_however_it_is_punctuated(tmp_path, monkeypatch):
    monkeypatch.setattr(suites, "FOLDER", tmp_path)
    (tmp_path / "llama-3-8b.txt").write_text("# heading\nsoftmax:rows=1,cols=2 count=32\n")
    for spelling in ("llama-3-8b", "Llama3-8B", "llama_3_8b"):
        (request,) = read_inputs([f"suite:{spelling}"], "cuda").requests
        assert request == Request(parse_workload("softmax:rows=1,cols=2,dtype=bf16"), 32, "", "suite:llama-3-8b")


@pytest.mark.slow
def test_reading_imports_no_torch(tmp_path):
    (tmp_path / "a.csv").write_text("GemmTunableOp_float_NN,nn_4_4_4\n")
    script = "import sys, tuner.inputs; tuner.inputs.read_inputs(['a.csv'], 'cpu'); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 0
