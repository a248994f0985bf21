import re

import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from flowtt_torchrec.dlrm.scores import Scores
from tests.data.logs import fields, text
from tests.dlrm.runs import BRIEF, train


def test_without_data_it_says_so_and_learns_synthetic_clicks_at_full_kaggle_sizes(tmp_path, capsys):
    metrics = train(tmp_path)
    assert "synthetic" in capsys.readouterr().out
    assert metrics["test_auc"] > 0.78
    assert metrics["test_logloss"] < 0.5
    assert metrics["samples_per_second"] > 0
    assert metrics["dense_embedding_bytes"] == 33_762_577 * 16 * 4
    assert 100 <= metrics["dense_embedding_bytes"] / metrics["embedding_bytes"] < 101
    assert (metrics["world_size"], metrics["tables"]["C3"]["sharding"]) == (1, "table_wise")


def test_embedding_dense_compresses_nothing(tmp_path):
    metrics = train(tmp_path, *BRIEF, "--embedding", "dense")
    assert metrics["embedding_bytes"] == metrics["dense_embedding_bytes"]


def test_a_seed_repeats_and_another_differs(tmp_path):
    first, again, other = (train(tmp_path / str(at), *BRIEF, "--seed", seed) for at, seed in enumerate((1, 1, 2)))
    assert first["test_logloss"] == pytest.approx(again["test_logloss"], abs=1e-6)
    assert first["test_logloss"] != pytest.approx(other["test_logloss"], abs=1e-6)


def test_the_last_tenth_is_tested_and_odd_paths_are_printed_as_typed(tmp_path, capsys):
    rows = fields(200)
    for row in rows[180:]:
        row[0] = "0"
    (tmp_path / "a.tsv").write_text(text(rows))
    output = tmp_path / "[bold]a b:smile:"
    metrics = train(output, *BRIEF, "--dataset", "criteo", "--data", tmp_path / "a.tsv")
    assert (metrics["test_rows"], metrics["test_auc"]) == (20, None)
    assert str(output) in capsys.readouterr().out


@pytest.mark.parametrize(("name", "message"), [("absent", "no such file"), ("empty", "holds no data files")])
def test_an_unusable_data_path_is_an_error_and_not_synthetic_data(tmp_path, name, message):
    (tmp_path / "empty").mkdir()
    with pytest.raises(SystemExit, match=f"{name}: .*{message}"):
        train(tmp_path / "out", "--data", tmp_path / name)
    assert not (tmp_path / "out" / "metrics.json").exists()


@pytest.mark.parametrize(
    "flags",
    [
        "--interaction_type=dcn --dcn_num_layers 2 --dcn_low_rank_dim 8 --adagrad --eps 1e-6 "
        f"--multi_hot_distribution_type uniform --multi_hot_sizes {','.join('32' * 13)}",
        "--interaction_type projection --interaction_branch1_layer_sizes 32,32 --interaction_branch2_layer_sizes 16",
        "--embedding_dim 8 --dense_arch_layer_sizes 16,8 --over_arch_layer_sizes 16,1",
        "--sgd --learning_rate 0.5 --shuffle_training_set --drop_last_training_batch --pin_memory --mmap_mode",
    ],
    ids=["dcn-multi-hot", "projection", "sizes", "sgd"],
)
def test_dlrm_main_flags_train_another_model(tmp_path, flags):
    plain, varied = train(tmp_path / "plain", *BRIEF), train(tmp_path / "varied", *BRIEF, *flags.split())
    assert 0 < varied["test_logloss"] < 1
    assert varied["test_logloss"] != pytest.approx(plain["test_logloss"], abs=1e-5)


def test_the_rate_warms_up_then_decays_and_stays(tmp_path, capsys):
    flags = "--epochs 2 --learning_rate 0.16 --lr_warmup_steps 2 --lr_decay_start 3 --lr_decay_steps 4 --print_lr"
    train(tmp_path, *BRIEF, *flags.split())
    rates = [float(rate) for rate in re.findall(r"learning rate (\S+)", capsys.readouterr().out)]
    assert rates == [0.08, 0.16, 0.16, 0.09, 0.04, 0.01, 0.01, 0.01]


def test_validation_runs_as_often_as_asked_and_leaves_training_alone(tmp_path, capsys):
    plain = train(tmp_path / "plain", *BRIEF)
    validated = train(tmp_path / "validated", *BRIEF, "--validation_freq_within_epoch", 3, "--limit_val_batches", 1)
    assert capsys.readouterr().out.count("Validation: AUC") == 2
    assert 0 < validated["validation_auc"] < 1
    assert validated["test_logloss"] == pytest.approx(plain["test_logloss"], abs=1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tt-ranks 500", "table 'C2'.*from 1 to 128"),
        ("--multi_hot_sizes 1,2", "--multi-hot-sizes takes 26 numbers, got 2"),
        ("--over_arch_layer_sizes 8,x", "--over-arch-layer-sizes takes positive integers"),
        ("--dense_arch_layer_sizes 512,64", "must end in --embedding-dim"),
        ("--batch_size 8", "not both"),
        ("--test-fraction 1", "none to train on"),
        ("--sgd --learning_rate 1e30", "diverged"),
    ],
)
def test_impossible_flags_are_named(tmp_path, flags, message):
    with pytest.raises(SystemExit, match=message):
        train(tmp_path, *BRIEF, *flags.split())


def test_scores_equal_scikit_learns_even_with_ties():
    logits = torch.randn(500).round(decimals=1)
    labels = torch.bernoulli(logits.sigmoid())
    scores = Scores.of(logits, labels)
    assert scores.auc == pytest.approx(roc_auc_score(labels, logits))
    assert scores.logloss == pytest.approx(log_loss(labels, logits.double().sigmoid()))


def test_the_cores_have_a_rate_of_their_own(tmp_path):
    def loss(name, *flags):
        return train(tmp_path / name, *BRIEF, "--learning-rate", 0, *flags)["test_logloss"]

    untrained = loss("untrained")
    assert loss("longer", "--epochs", 2) == pytest.approx(untrained, abs=1e-7)
    assert loss("cores", "--tt-learning-rate", 5) != pytest.approx(untrained, abs=1e-5)
