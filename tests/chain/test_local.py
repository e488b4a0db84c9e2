import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from ipaddress import IPv4Address

import psutil
import pytest
import requests

from bladenet.chain import local
from bladenet.chain.dev_chain import DevChainClient
from bladenet.chain.local import LocalChain
from bladenet.chain.local_domain import LOCAL_CHAIN_ID
from bladenet.chain.rpc import RpcClient
from bladenet.errors import BadInput, BladenetError
from tests.chain.chains import get_shared_chain_url, on_both_chains
from tests.support.nodes import wait_until
from tests.support.size import FULL_SIZE

OWNER = b"\x07" * 20
YEAR_SECONDS = 365 * 86_400

KILLED_RUN = """
import sys, pathlib
from bladenet.chain.local import LocalChain
from bladenet.chain.memory_settlement import InMemorySettlement
with LocalChain(sys.argv[1], pathlib.Path(sys.argv[2])) as chain:
    light = {"web3", "eth_account", "torch"}.isdisjoint(sys.modules)
    print(chain.url, chain.pid, light, flush=True)
    input()
"""


def list_process_tree(pid):
    return [psutil.Process(pid), *psutil.Process(pid).children()]


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def modify_chain_state(url):
    rpc = RpcClient(url)
    DevChainClient(rpc).fund_account(OWNER)
    DevChainClient(rpc).advance_time(YEAR_SECONDS)
    rpc.request("evm_mine")
    return rpc.get_timestamp()


def assert_state_preserved(url, stopped_at):
    rpc = RpcClient(url)
    rpc.request("evm_mine")
    assert (rpc.get_chain_id(), rpc.get_nonce(OWNER)) == (LOCAL_CHAIN_ID, 1)
    assert stopped_at <= rpc.get_timestamp() < stopped_at + 3600


def has_dumped_state(directory, timestamp):
    with suppress(OSError, ValueError):
        block = json.loads((directory / "dump.json").read_text())["block"]
        return int(block["timestamp"], 16) >= timestamp
    return False


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir()}


@on_both_chains
def test_the_chain_ends_with_a_killed_run_and_keeps_its_state_and_clock(kind, tmp_path):
    directory = tmp_path / "a run" / "chain"
    command = [sys.executable, "-c", KILLED_RUN, kind, directory]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as run:
        url, pid, has_no_heavy_imports = run.stdout.readline().split()
        processes, stopped_at = list_process_tree(int(pid)), modify_chain_state(url)
        assert has_no_heavy_imports == "True"
        assert os.getsid(int(pid)) != os.getsid(run.pid)
        run.kill()
    with LocalChain(kind, directory, copy=True) as copy:
        stored = read_files(directory)
        assert_state_preserved(copy.url, stopped_at)
        assert not any(map(is_running, processes))
        processes = list_process_tree(copy.pid)
    assert not any(map(is_running, processes))
    assert read_files(directory) == stored


@pytest.mark.parametrize("kind", ["anvil", "ganache"] if FULL_SIZE else ["ganache"])
def test_the_state_survives_a_kill_of_the_chain_itself(kind, tmp_path):
    with LocalChain(kind, tmp_path) as chain:
        stopped_at = modify_chain_state(chain.url)
        deadline = time.monotonic() + 30
        while kind == "anvil" and not has_dumped_state(
            tmp_path, stopped_at
        ):  # It writes at intervals.
            assert time.monotonic() < deadline
            time.sleep(0.1)
        os.killpg(chain.pid, signal.SIGKILL)
    with LocalChain(kind, tmp_path) as chain:
        assert_state_preserved(chain.url, stopped_at)


def test_anvil_falls_back_to_its_last_complete_state_file(tmp_path):
    with LocalChain("anvil", tmp_path) as chain:
        stopped_at = modify_chain_state(chain.url)
    (tmp_path / "dump.json").write_text('{"block": {"numb')
    with LocalChain("anvil", tmp_path) as chain:
        assert_state_preserved(chain.url, stopped_at)


@on_both_chains
def test_a_web_page_cannot_call_the_chain(kind):
    session, url = requests.Session(), get_shared_chain_url(kind)
    session.trust_env = False
    origin = {"Origin": "http://127.0.0.1:1"}
    preflight = session.options(url, headers=origin | {"Access-Control-Request-Method": "POST"})
    assert "Access-Control-Allow-Origin" not in preflight.headers
    # A browser sends this one without a preflight.
    body = '{"jsonrpc": "2.0", "id": 1, "method": "eth_chainId", "params": []}'
    assert (
        "result"
        not in session.post(url, body, headers=origin | {"Content-Type": "text/plain"}).text
    )
    assert "result" in session.post(url, body, headers={"Content-Type": "application/json"}).text


@on_both_chains
def test_start_error_reports_a_port_in_use(kind, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        chain = LocalChain(kind, tmp_path, port=taken.getsockname()[1])
        with chain, pytest.raises(BladenetError, match=r"did not start: [^µ]*already in use"):
            _ = chain.url


@on_both_chains
def test_a_killed_chain_is_named_as_the_cause_of_a_failed_request(kind):
    expected = f"^{kind} has stopped: it was killed by SIGKILL$"
    with pytest.raises(BladenetError, match=expected), LocalChain(kind, None) as chain:
        rpc, process = RpcClient(chain.url), list_process_tree(chain.pid)[-1]
        process.kill()
        wait_until(lambda: not is_running(process))
        rpc.get_block_number()


def test_a_port_can_be_chosen(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    with LocalChain("anvil", tmp_path, port=port) as chain:
        assert chain.url == f"http://127.0.0.1:{port}"


@on_both_chains
def test_chain_with_block_seconds_mines_periodically_and_listens_only_on_its_host(kind):
    with LocalChain(kind, None, host=IPv4Address("127.0.0.2"), block_seconds=0.1) as chain:
        rpc = RpcClient(chain.url)
        wait_until(lambda: rpc.get_block_number() > 2)
        listening = (
            link for process in list_process_tree(chain.pid) for link in process.net_connections()
        )
        assert {link.laddr.ip for link in listening if link.status == "LISTEN"} == {"127.0.0.2"}


@on_both_chains
def test_exit_during_startup_leaves_no_process(kind, tmp_path):
    with LocalChain(kind, tmp_path) as chain:
        processes = list_process_tree(chain.pid)
    assert not any(map(is_running, processes))


def test_directory_is_locked_by_one_chain_at_a_time(tmp_path, monkeypatch):
    with LocalChain("anvil", tmp_path), monkeypatch.context() as patch:
        patch.setattr(local, "STOP_TIMEOUT_SECONDS", 0.1)
        with pytest.raises(BadInput, match="another run"), LocalChain("anvil", tmp_path):
            pass


@on_both_chains
def test_copying_a_missing_chain_raises(kind, tmp_path):
    with pytest.raises(BadInput, match="holds no"), LocalChain(kind, tmp_path / "x", copy=True):
        pass


def test_a_missing_node_says_how_to_install_it(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BladenetError, match=r"nodejs\.org"), LocalChain("ganache", tmp_path):
        pass
