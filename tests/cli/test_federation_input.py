"""Errors of the `node`, `federation` and `chain` commands, run in-process to save start-up time."""

import json
import os
import signal
import subprocess
import tomllib
from pathlib import Path

import psutil
import pytest
from typer.testing import CliRunner

from bladenet.chain.federation import FederationContract
from bladenet.chain.local import LocalChain
from bladenet.chain.rpc import RpcClient
from bladenet.cli.main import app
from bladenet.errors import BadInput
from bladenet.node.config import parse_config
from bladenet.node.membership import deployment, enrolment
from bladenet.node.node_directory import NodeDirectory
from bladenet.primitives.signing import Domain, SigningKey
from bladenet.storage.keystore import read_keystore, write_keystore
from bladenet.storage.scoresheet import MemberScore, Scoresheet
from tests.chain.chains import get_shared_chain_url
from tests.support.nodes import PASSWORD, write_rows
from tests.support.runs import build_command, read_all_files

FOUNDERS = ("north", "south", "east")
SERIES = "--task series --label broken"


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BLADENET_PASSWORD", PASSWORD)
    monkeypatch.setattr(
        enrolment, "write_keystore", lambda *arguments: write_keystore(*arguments, guessable=False)
    )


def run_line(line):
    words = line.replace("URL", get_shared_chain_url()).split(" ")
    result = CliRunner().invoke(app, words, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.output


def assert_rejected(line, cause):
    """Assert that `line` raises `BadInput` matching `cause`, and changes no file."""

    def snapshot_files():
        return {
            file: content
            for file, content in read_all_files(Path()).items()
            if file.name != ".lock"
        }

    before = snapshot_files()
    with pytest.raises(BadInput, match=cause):
        run_line(line)
    assert snapshot_files() == before


def init_node(name, options=SERIES, channel="level"):
    write_rows(file := Path(f"{name}.csv"), len(name))
    file.write_text(file.read_text().replace("level", channel))
    return run_line(f"node init {name} --name {name} --data {file} {options}")


def create_federation(out="federation", founders=FOUNDERS):
    for name in founders:
        init_node(name)
        run_line(f"chain --rpc URL --fund {name}")
    run_line(f"federation create {' '.join(founders)} --rpc URL --out {out} --budget 1")
    for name in founders:
        run_line(f"node join {name} {out} --rpc URL")
        deposit_stake(name)


def deposit_stake(name):
    node = NodeDirectory(Path(name))
    contract = FederationContract.from_address(
        RpcClient(get_shared_chain_url()), node.read_federation_file().domain.contract
    )
    contract.join(read_keystore(node.keystore, PASSWORD), 10**18)


def get_member_statuses(directory="north"):
    members = json.loads(run_line(f"federation status {directory} --json"))["members"]
    return {member["name"]: member["status"] for member in members}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ("--listen 7445", "a host and a port"),
        ("--listen 0.0.0.0:7445", "set 'advertise'"),
        ("--advertise farm.example:7445", "needs 'listen'"),
        ("--set rounds=5", "federation create"),
        ("--set keep_rounds=10", r"node\.toml"),
        ("--label absent", "absent"),
        ("--name a\x1b[2J", "control character"),
    ],
)
def test_invalid_init_options_create_no_node(options, cause):
    write_rows(Path("rows.csv"), 0)
    assert_rejected(f"node init n --name n --data rows.csv {SERIES} {options}", cause)


def test_a_key_is_private_and_never_replaced(monkeypatch):
    Path("north").mkdir(mode=0o755)
    address = init_node("north").split()[1]
    node = NodeDirectory(Path("north"))
    assert [path.stat().st_mode & 0o777 for path in (node.path, node.keystore)] == [0o700, 0o600]
    assert_rejected(f"node init north --name north --data north.csv {SERIES}", "not empty")
    assert_rejected("node run north", "node join")
    assert_rejected("node join south federation --rpc URL", "node init")
    Path("saved.txt").write_bytes("\ufeffpass wörd\r\n".encode())
    monkeypatch.setenv("BLADENET_PASSWORD_FILE", "saved.txt")
    assert init_node("south").split()[1] != address
    assert read_keystore(Path("south/keystore.json"), "pass wörd")


def test_federation_create_validates_its_input_before_any_transaction():
    for name in FOUNDERS:
        init_node(name)
    init_node("odd", channel="pressure")
    create = "federation create north --rpc URL --out federation"
    assert_rejected(f"{create} south --budget 1", "3 to 1024 founders, not 2")
    assert_rejected(f"{create} south south --budget 1", "two applications")
    assert_rejected(f"{create} south east", "--budget")
    assert_rejected(
        f"{create} south east --budget 1 --task icing", "north applied with task = 'series'"
    )
    assert_rejected(f"{create} south odd --budget 1", "odd has none of the others' channels")
    assert_rejected(
        f"{create} south east --budget 1 --set peers=4", "not a setting of a federation"
    )
    assert_rejected(f"{create} south east --budget 1", "holds 0 ETH")
    run_line("chain --rpc URL --fund north")
    assert_rejected(f"{create} south east --budget 1 --out north.csv/below", "cannot create")
    run_line(f"{create} south east --budget 1")
    assert "short of stake and gas" in run_line("node join south federation --rpc URL")
    assert NodeDirectory(Path("south")).read_settings().task == "series"
    run_line("node join north federation --rpc URL")
    assert_rejected("federation close north --petition p.json", "awaits founders")


def test_a_founder_cannot_choose_which_files_a_member_reads(monkeypatch):
    for name in FOUNDERS:
        init_node(name)
    run_line("chain --rpc URL --fund north")
    monkeypatch.setattr(deployment, "READER_KEYS", ())
    create = f"federation create {' '.join(FOUNDERS)} --rpc URL --out f --budget 1"
    run_line(f"{create} --set data=east.csv")
    assert_rejected("node join south f --rpc URL", r"sets '\w+', but only you")


def test_round_seconds_must_exceed_the_confirmation_time():
    for name in FOUNDERS:
        init_node(name)
    with LocalChain("anvil", None) as chain:
        run_line(f"chain --rpc {chain.url} --fund north")
        RpcClient(chain.url).request("anvil_mine", 40, 12)  # Blocks, and seconds between them.
        create = f"federation create {' '.join(FOUNDERS)} --rpc {chain.url} --out f --budget 1"
        assert_rejected(f"{create} --set confirmations=12 --set round_seconds=120", "takes 144 s")
        assert "rounds of up to 552 s" in run_line(f"{create} --set confirmations=12")


def test_a_proposal_file_is_valid_for_one_motion_in_one_federation():
    create_federation()
    create_federation("other", ("a", "b", "c"))
    init_node("west")
    init_node("odd", channel="pressure")
    assert "must still admit" in run_line("node join west federation --rpc URL")
    assert_rejected("federation close north", "takes a majority")
    for _ in range(2):
        assert "1 of 2" in run_line("federation close north --petition close.json")
    assert_rejected("federation close a --petition close.json", "another federation")
    assert_rejected("federation admit south west --petition close.json", "petition to 'close")
    assert_rejected("federation admit west west --petition p.json", "only a member")
    assert_rejected("federation admit south odd --petition p.json", "none of the others' channels")
    assert_rejected("federation admit south east --petition p.json", "admitted before")
    assert_rejected("federation admit south west --petition absent/p.json", "no folder")
    assert_rejected("federation fund north 1000000", "short of")
    assert_rejected("federation fund north 1,5", "not an amount")
    assert "Done" in run_line("federation close south --petition close.json")
    assert_rejected("federation fund north 1", "has closed")
    assert_rejected("node join odd federation --rpc URL", "has closed")


def test_dropping_below_three_members_requires_force():
    create_federation()
    assert_rejected("withdraw east --leave", "--force")
    assert_rejected("federation remove north east --petition out.json", "rounds need 3 members")
    assert_rejected("federation remove north nobody --petition out.json", "no one member")
    init_node("west")
    for name in FOUNDERS[:2]:
        run_line(f"federation admit {name} west/application.json --petition in.json")
    run_line("chain --rpc URL --fund west")
    run_line("node join west federation --rpc URL")
    deposit_stake("west")
    for name in ("north", "south", "west"):
        assert get_member_statuses()["east"] == "active"
        run_line(f"federation remove {name} east --petition out.json")
    run_line("withdraw west --leave --force")
    assert get_member_statuses() == {
        "north": "active",
        "south": "active",
        "east": "gone",
        "west": "gone",
    }
    assert_rejected("node join east federation --rpc URL", "has left")
    assert "1 of 2" in run_line("federation close north --petition close.json")
    run_line("withdraw south --leave --force")
    assert_rejected("federation close north --petition close.json", "a last member")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("chain", "give one of"),
        ("chain run --practice chain", "give one of"),
        ("chain run --host 127.0.0.2", "--host goes with --practice"),
        ("chain --rpc URL", "needs --fund"),
        ("chain --rpc URL --fund 0x12", "40 hexadecimal"),
        ("chain --practice chain --host farm.example", "IPv4"),
        ("chain --practice .", "holds no chain"),
        ("chain --practice notes.json/chain", "cannot create"),
    ],
)
def test_invalid_chain_options_start_no_chain(line, cause):
    Path("notes.json").write_text("{}")
    assert_rejected(line, cause)


def test_a_practice_chain_resumes_with_its_stored_kind_and_its_exit_is_reported():
    owner, start = b"\x09" * 20, build_command("chain", "--practice", "chain", "--port", 0)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        [*start, "--kind", "anvil", "--fund", f"0x{owner.hex()}"], **pipes
    ) as one:
        assert "play money" in one.stdout.readline()
        one.terminate()
    assert_rejected("chain --practice chain --kind ganache", "of kind anvil")
    with subprocess.Popen(start, **pipes) as two:
        try:
            url = two.stdout.readline().split()[1]
            assert url.startswith("http://127.0.0.1:")
            assert RpcClient(url).get_balance(owner) > 10**18
        finally:
            os.killpg(psutil.Process(two.pid).children()[0].pid, signal.SIGKILL)
        assert two.wait(60) == 1
        assert "anvil" in two.stderr.read()


@pytest.mark.parametrize(
    ("text", "cause"),
    [("keep_round = 9", "only format, name"), ("[reading]\nkeep_rounds = 9", "belongs above")],
)
def test_a_misplaced_key_in_node_toml_is_reported(text, cause):
    with pytest.raises(BadInput, match=cause):
        parse_config(tomllib.loads(f'name = "north"\n{text}'))


def test_an_applicant_flagged_by_gant_is_rejected_with_the_scores_option():
    keys = {name: SigningKey.from_seed(0, name) for name in ("north", "south", "west")}
    member_scores = tuple(
        MemberScore(key.address, name, bytes(32), None, None, 20_000, flagged=name == "west")
        for name, key in keys.items()
    )
    sheet = Scoresheet(
        Domain(1, bytes(20)), bytes(32), bytes(32), 0, {}, 0, bytes(32), {}, member_scores
    )
    sheet.sign_with(list(keys.values())).write(Path("scores.json"))
    create_federation()
    init_node("west")
    init_node("far")
    create = "federation create north south west --rpc URL --out other --budget 1"
    assert_rejected(f"{create} --scores scores.json", "flags west: it scored only 0.020")
    assert_rejected(f"{create} --set contribution=gant", "only in `bladenet run`")
    assert_rejected(
        "federation admit north west --petition p.json --scores scores.json", "flags west"
    )
    assert_rejected(
        "federation admit north west --petition p.json --scores south", "no GANT scores"
    )
    output = run_line("federation admit north far --petition p.json --scores scores.json")
    assert "did not score far" in output and "1 of 2" in output
