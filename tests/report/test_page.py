import json
import re
import shutil
from decimal import Decimal

import pytest
from typer.testing import CliRunner

from bladenet.alarms.detector import Detector
from bladenet.bootstrap.keyring import derive_peer_keys
from bladenet.chain.federation import FederationContract
from bladenet.chain.rpc import RpcClient
from bladenet.cli.main import app
from bladenet.errors import BadInput
from bladenet.node.config import parse_config
from bladenet.node.federation_directory import FederationFile, write_federation_file
from bladenet.node.node_directory import NodeDirectory
from bladenet.report import turbines
from bladenet.report.request import ExchangeRate
from bladenet.runner.observer import Observer
from bladenet.runner.stored_chain import open_stored_chain
from bladenet.storage.keystore import write_keystore
from bladenet.storage.run_directory import RunDirectory
from tests.data.samples import write_csv_file
from tests.report.pages import (
    HOSTILE_NAMES,
    extract_rows,
    extract_section,
    extract_text,
    render_page,
)
from tests.support.runs import read_all_files, read_summary, run_toy_task


def invoke_report(*arguments):
    return CliRunner().invoke(app, ["report", *map(str, arguments)], catch_exceptions=False)


def copy_with_settings(run, destination, **settings):
    shutil.copytree(run, destination)
    manifest = json.loads((destination / "run.json").read_text())
    manifest["settings"] |= settings
    (destination / "run.json").write_text(json.dumps(manifest))
    return destination


@pytest.fixture(scope="module")
def chain_page(chain_run):
    return render_page(chain_run, rate=ExchangeRate("NOK", Decimal("30000.5")))


def test_net_pay_is_what_each_wallet_gained(chain_run, chain_page):
    run_directory = RunDirectory(chain_run)
    displayed = extract_rows(extract_section(chain_page, "pay"))[:-1]
    stake = 10**18
    with open_stored_chain(run_directory, copy=True) as (chain, _):
        rpc, keys = RpcClient(chain.url), derive_peer_keys(run_directory.read_settings(), 10)
        gains = [Decimal(rpc.get_balance(key.address) - stake) / 10**18 for key in keys]
    for row, gain, member in zip(displayed, gains, read_summary(chain_run)["members"], strict=True):
        name, _, _, gas, net, worth = (cell.replace("−", "-") for cell in row)
        assert name == member["name"] + " attacker" * member["hostile"]
        assert Decimal(gas) == 0  # The buyer relays its stake and its withdrawal.
        assert net.startswith(f"{gain:.6f}")
        assert worth == f"{gain * Decimal('30000.5'):,.2f} NOK"


def test_displayed_roles_votes_and_blocks_match_the_ledger(chain_run, chain_page):
    summary = read_summary(chain_run)
    grid = extract_section(chain_page, "roles").split('class="marks"')[0]
    for member, row in zip(summary["members"], grid.split("<div>")[1:], strict=True):
        assert row.count('class="aggregated"') == member["aggregated"]
    assert (grid.count('class="validator"'), grid.count('class="sealer"')) == (3 * 4, 4)
    finals = list(RunDirectory(chain_run).store.iter_blocks())
    for row, final in zip(
        extract_rows(extract_section(chain_page, "blocks")), finals[::-1], strict=True
    ):
        noes = [
            bool(v.verdict) for ballot in final.block.body.ballots for v in ballot.payload.votes
        ]
        assert row[3] == f"{noes.count(False)} / {noes.count(True)}"
        assert row[5] == f"0x{final.block.header.compute_digest().hex()[:12]}…"
    assert 'class="rejected"' in grid
    assert '<path class="score"' in extract_section(chain_page, "learning")


def test_the_summary_comes_first_and_discloses_simulation_attack_and_test_ether(chain_page):
    assert re.search('<section id="(.*?)"', chain_page)[1] == "summary"
    words = extract_text(extract_section(chain_page, "summary"))
    for phrase in ("10 members trained", "Simulated.", "staged attack", "play money", "✓ Passed"):
        assert phrase in words


def test_alarms_are_those_that_predict_raises_on_the_test_rows(farm_run):
    page, expected_count = render_page(farm_run), 0
    for prediction in Detector.load(farm_run).predict(farm_run.parent / "farm").turbines:
        test_start_seconds = prediction.record.seconds[-(len(prediction.record) // 5)]
        alarms = sum(event.end_s > test_start_seconds for event in prediction.events)
        assert f"{prediction.record.name} {alarms} alarm" in extract_text(
            extract_section(page, "alarms")
        )
        expected_count += alarms
    assert expected_count and f"raises {expected_count} alarm" in extract_text(page)
    assert page.count('<path class="curve"') == 3
    assert "Simulated" not in page and "Weak" not in page


def test_the_summary_discloses_weak_labels(farm_run, tmp_path):
    run = copy_with_settings(farm_run, tmp_path / "run", weak_labels=True)
    (run / "summary.json").unlink()
    assert "Weak labels." in extract_text(extract_section(render_page(run), "summary"))


def test_missing_data_are_reported_and_the_data_option_locates_them(farm_run, tmp_path):
    run = copy_with_settings(farm_run, tmp_path / "run", data=str(tmp_path / "gone"))
    done = invoke_report(run)
    assert done.exit_code == 0 and "--data" in done.output
    alarms = extract_text(extract_section((run / "report.html").read_text(), "alarms"))
    assert str(tmp_path / "gone") in alarms and "--data" in alarms
    invoke_report(run, "--data", farm_run.parent / "farm")
    assert "never saw in training" in (run / "report.html").read_text()
    with pytest.raises(BadInput, match="nowhere"):
        invoke_report(run, "--data", tmp_path / "nowhere")


def test_other_data_are_never_presented_as_test_rows(farm_run, monkeypatch):
    monkeypatch.setattr(turbines, "MAX_SCORED_ROWS", 500)
    one = farm_run.parent / "farm" / f"{HOSTILE_NAMES[2]}.parquet"
    words = extract_text(render_page(farm_run, path_overrides={"data": str(one)}))
    assert "test rows cannot be told apart" in words and "Only the latest rows" in words
    assert "held back" not in words and "Events caught" not in words


def test_a_comparison_is_shown_only_for_the_runs_own_model(tmp_path):
    digest = run_toy_task(tmp_path, rounds=1)["model_digest"]
    wins = {"format": 1, "overall": {}, "federated_beats": {"alone": {"on": 7, "of": 9}}}
    for of_model in (digest, "0x00"):
        (tmp_path / "evaluation.json").write_text(json.dumps(wins | {"model_digest": of_model}))
        assert ("alone on 7 of 9" in render_page(tmp_path)) == (of_model == digest)


def test_gant_scores_are_shown_with_their_flags(tmp_path):
    summary = run_toy_task(tmp_path, rounds=1)
    marks = [
        {"name": "<i>", "score": 0.75, "share": 1.0, "flagged": False, "flaw": None},
        {"name": "b", "score": 0.0, "share": 0.0, "flagged": True, "flaw": None},
    ]
    sheet = {"samples": 8, "test_images": {"a": 40, "b": 2}, "scarce_classes": ["b"]}
    (tmp_path / "summary.json").write_text(
        json.dumps(summary | {"gant": sheet | {"members": marks}})
    )
    displayed = extract_section(render_page(tmp_path), "gant")
    assert extract_rows(displayed) == [
        ["<i>", "0.750", "100.0%"],
        ["b flagged: low score", "0.000", "0.0%"],
    ]
    assert "On 42 images, generated from 8 samples. These scores are unsure" in extract_text(
        displayed
    )


def test_predictions_replace_earlier_ones_but_not_the_runs_labels(farm_run, tmp_path):
    labels, earlier = tmp_path / "labels/icing.csv", tmp_path / "labels/earlier.csv"
    run = copy_with_settings(farm_run, tmp_path / "run", events=str(labels.parent))
    write_csv_file(labels, "start,end\n")
    write_csv_file(earlier, "time,probability,alarm\n")
    predict = ["predict", str(run), str(next(farm_run.parent.glob("farm/W*"))), "--out"]
    with pytest.raises(BadInput, match="part of the run's data"):
        CliRunner().invoke(app, [*predict, str(labels)], catch_exceptions=False)
    CliRunner().invoke(app, [*predict, str(earlier)], catch_exceptions=False)
    assert labels.read_text() == "start,end\n" and earlier.stat().st_size > 1000


@pytest.mark.parametrize("damaged", ["tensors/*", "ledger.sqlite", "summary.json"])
def test_a_failed_audit_is_in_the_summary_and_the_exit_status(tmp_path, damaged):
    run_toy_task(tmp_path, rounds=2)
    next(tmp_path.glob(damaged)).write_bytes(b"damaged" * 99)
    assert invoke_report(tmp_path).exit_code == 1
    page = (tmp_path / "report.html").read_text()
    assert "do not rely" in extract_section(page, "summary") and "Passed" not in page


def test_an_active_run_is_reported_as_unfinished_and_later_as_interrupted(tmp_path):
    seen = []

    class Reader(Observer):
        def settled(self, report, credited):
            before = read_all_files(tmp_path)
            seen.append((render_page(tmp_path), sum(credited.values())))
            assert read_all_files(tmp_path) == before
            if len(seen) == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_toy_task(tmp_path, observer=Reader())
    assert "1 of 6 rounds are on record. The run has not finished" in extract_text(seen[0][0])
    assert f"earned {sum(paid for _, paid in seen) / 1e18:.6f} ETH" in extract_text(seen[1][0])
    assert "2 of 6 rounds are on record. The run was interrupted" in extract_text(
        render_page(tmp_path)
    )
    (tmp_path / ".lock").unlink(missing_ok=True)
    (tmp_path / ".lock").mkdir()  # Any attempt to lock would now fail.
    assert "2 of 6 rounds" in extract_text(render_page(tmp_path, live=True))


def test_a_nodes_page_uses_its_chain_and_falls_back_to_the_ledger(tmp_path):
    class Stop(Observer):
        def settled(self, report, credited):
            if report.deal.height == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        run_toy_task(tmp_path, chain="ganache", observer=Stop())
    run, node = RunDirectory(tmp_path), NodeDirectory(tmp_path)
    shutil.rmtree(run.model, ignore_errors=True)  # No block names the interrupted run's model.
    (genesis, domain), keys = run.store.read_genesis(), derive_peer_keys(run.read_settings(), 10)
    federation_file = FederationFile(1, domain, 0, genesis, {"rounds": 6}, [])
    write_federation_file(node.federation, federation_file, run.store.load_tensors(genesis.model))
    write_keystore(node.keystore, keys[0], "for tests", guessable=False)
    with open_stored_chain(run, copy=True) as (chain, contract):
        reading = {"data": "rows.csv"}
        node.write_config(
            parse_config({"name": "p0", "rpc": f"{chain.url}?secret", "reading": reading})
        )
        FederationContract.from_address(RpcClient(chain.url), contract).resign(keys[3])
        page = render_page(tmp_path)
    assert "9 members train" in extract_text(page) and "✓ Passed" in page
    names = [row[0] for row in extract_rows(extract_section(page, "pay"))]
    assert names[0] == "p0 this node" and names[3] == "p3 has left"
    page = render_page(tmp_path)
    assert "Partial. Replaying the ledger found nothing wrong" in extract_text(page)
    assert "Passed" not in page and "secret" not in page
    assert len(extract_rows(extract_section(page, "blocks"))) == 2


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--rate", 2], "go together"),
        (["--currency", "EUR"], "go together"),
        (["--rate", "nan", "--currency", "EUR"], "above 0"),
        (["--rate", -1, "--currency", "EUR"], "above 0"),
        (["--out", "summary.json"], "ends in .html"),
        (["--serve", "--out", "a.html"], "writes no file"),
        (["--port", 8000], "goes with --serve"),
        (["--set", "rounds=3"], "not 'rounds'"),
        (["--data", "."], "was simulated"),
        (["--rpc", "http://127.0.0.1"], "takes no --rpc"),
    ],
)
def test_invalid_report_options_are_rejected_with_their_cause(chain_run, arguments, cause):
    with pytest.raises(BadInput, match=cause):
        invoke_report(chain_run, *arguments)


def test_a_directory_without_a_run_gets_no_page(tmp_path):
    with pytest.raises(BadInput, match="holds no run"):
        invoke_report(tmp_path)
    assert not any(tmp_path.iterdir())
