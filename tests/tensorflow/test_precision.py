"""FusedAdam, Combined, compression, quantize and statistics through TensorFlow."""

import math

import keras
import numpy as np
import pytest
import tensorflow as tf

import roundel.keras as rd
from roundel.comm import residuals
from roundel.tensorflow.devices import to_torch
from tests.launch import on_ranks

SHAPES = [(), (3,), (200, 130), (7, 5), (20_000,)]


def against_keras():
    random = np.random.default_rng(0)
    for as_graph in (False, True):
        values = [random.normal(size=shape).astype("float32") for shape in SHAPES]
        ours, exact = ([keras.Variable(each, dtype=dtype) for each in values] for dtype in ("float32", "float64"))
        options = {"epsilon": 1e-3, "weight_decay": 0.2, "global_clipnorm": 5.0, "loss_scale_factor": 8.0}
        schedule = keras.optimizers.schedules.CosineDecay(0.0, 10, warmup_target=0.05, warmup_steps=2)
        fused, stock = rd.FusedAdam(schedule, **options), keras.optimizers.Adam(schedule, **options)
        fused.exclude_from_weight_decay(ours[3:4]), stock.exclude_from_weight_decay(exact[3:4])
        apply = lambda gradients: fused.apply(gradients, ours)  # noqa: E731
        apply = tf.function(apply) if as_graph else apply
        for step in range(5):
            gradients = [tf.constant(random.normal(size=shape) * 0.1 * step, tf.float32) for shape in SHAPES]
            apply(gradients)
            stock.apply([tf.cast(each, tf.float64) for each in gradients], exact)
        apply([each * math.inf for each in gradients])  # It is skipped.
        for mine, theirs in zip(ours, exact, strict=True):
            np.testing.assert_allclose(mine.numpy(), theirs.numpy(), rtol=2e-6, atol=2e-6)


def test_fused_adam_is_keras_adam_in_float64():
    on_ranks("1x1", against_keras)


def share_memory():
    for shape in [(300, 100), (3,)]:
        for as_graph in (False, True):
            first = tf.ones(shape)
            weight, twin = tf.Variable(first), tf.Variable(first)
            optimizer = rd.FusedAdam(0.5)
            optimizer.build([weight])

            def step():
                before = tf.identity(weight)
                optimizer.apply([first], [weight])
                return before, tf.identity(weight)

            step = tf.function(step) if as_graph else step
            seen = [*step(), *step()]
            assert [np.unique(each).round(3).tolist() for each in (*seen, first, twin)] == [
                [1],
                [0.5],
                [0.5],
                [0],
                [1],
                [1],
            ]
            del seen
            address = to_torch([weight.value()])[0].data_ptr()
            tf.function(lambda: optimizer.apply([first], [weight]))()
            assert shape == (3,) or to_torch([weight.value()])[0].data_ptr() == address


def test_a_step_is_in_place_and_changes_nothing_that_shared_a_variables_memory():
    on_ranks("1x1", share_memory)


def make_model(stock=False):
    keras.utils.set_random_seed(0)
    keys = keras.Input((1,), dtype="int64")
    rows = rd.ShardedEmbedding([50], 8, sharding="row", name="table")(keys)
    rows = keras.layers.Flatten()(rows + keras.layers.Embedding(50, 8, name="embed")(keys))
    hidden = keras.layers.Dense(520, "tanh", name="layer_1")(rows)
    model = keras.Model(keys, keras.layers.Dense(8, name="layer_10")(hidden))
    return rd.convert_to_stock(model) if stock else model


def batch(step, ranks):
    keys = np.concatenate([np.random.default_rng([step, rank]).integers(50, size=(6, 1)) for rank in ranks])
    return keys, np.repeat(keys % 3, 8, 1).astype("float32")


def train_clipped(kind):
    model, plain = make_model(), make_model(stock=True)
    adam = {"learning_rate": 0.01, "epsilon": 1e-3}
    if kind == "fused":
        model.get_layer("table").weights[0].state.update = "global"
        inner, stock = rd.FusedAdam(**adam, global_clipnorm=0.3), [keras.optimizers.Adam(**adam)] * 3
    else:
        parts = {"layer_1/.*": rd.FusedAdam(**adam), "layer_10/.*": keras.optimizers.Adafactor()}
        inner = rd.Combined(keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.5), parts), global_clipnorm=0.3)
        stock = [keras.optimizers.SGD(0.5), keras.optimizers.Adam(**adam), keras.optimizers.Adafactor()]
    optimizer = rd.DistributedOptimizer(keras.optimizers.LossScaleOptimizer(inner, 1024.0), groups=["layer_1", "embed"])
    optimizer.build(model.trainable_variables)

    @tf.function
    def step(keys, labels, spoil):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(keys) - labels) ** 2) + spoil[0] * model.weights[-1][0]
            loss = optimizer.scale_loss(loss + spoil[1] * model.get_layer("table")(keys)[0, 0, 0])
        optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)

    owner = {id(each): {"layer_1": 1, "layer_10": 2}.get(each.path.split("/")[0], 0) for each in plain.weights}
    for number in range(6):
        spoil = [math.inf if number == at and rd.rank() else 0.0 for at in (2, 4)]
        step(*batch(number, [rd.rank()]), tf.constant(spoil))
        if number not in (2, 4):
            keys, labels = batch(number, range(rd.size()))
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((plain(keys) - labels) ** 2)
            gradients = [tf.convert_to_tensor(each) for each in tape.gradient(loss, plain.weights)]
            pairs = list(zip(tf.clip_by_global_norm(gradients, 0.3)[0], plain.weights, strict=True))
            for each in dict.fromkeys(stock):
                each.apply_gradients([pair for pair in pairs if stock[owner[id(pair[1])]] is each])
    assert optimizer.dynamic_scale.numpy() == 256
    every_key = np.arange(50)[:, None]
    np.testing.assert_allclose(outputs := model(every_key).numpy(), plain(every_key), atol=1e-4)
    return outputs.tobytes()


@pytest.mark.parametrize("kind", ["fused", "combined"])
def test_dense_gradients_and_shards_share_one_norm_and_skip_together(kind):
    assert len(set(on_ranks("1x2", train_clipped, kind))) == 1


def fit_with_everything(directory, epochs, steps):
    model, narrow = make_model(), rd.FloatFormat(5, 6, stochastic=True)
    adam = rd.FusedAdam(0.003, global_clipnorm=1.0, moments="bfloat16", lazy=["embed"], weight_format=narrow)
    statistics = rd.GradientStatistics(directory / "log.tsv", every=400)
    scaled = keras.optimizers.LossScaleOptimizer(adam, 2.0**126, dynamic_growth_steps=30)
    optimizer = rd.DistributedOptimizer(
        scaled, compression=rd.Compression.topk(0.1), groups=["layer_1"], statistics=statistics
    )
    model.compile(optimizer, "mse")
    batches = [batch(step, [rd.rank()]) for step in range(steps)]
    callbacks = [rd.callbacks.CheckpointCallback(directory)]
    model.fit(*map(np.concatenate, zip(*batches, strict=True)), 6, epochs, 0, callbacks, shuffle=False)
    assert model.get_layer("layer_1").kernel.value in residuals.kept
    keys, labels = batch(0, [0])
    state = [each.numpy().tobytes() for each in (*optimizer.variables, model(keys))]
    return state, float(np.mean((model(keys) - labels) ** 2))


@pytest.mark.timeout(600)
def test_replicas_stay_bit_identical_over_1000_steps_and_resume_with_what_was_unsent(tmp_path):
    first, second = on_ranks("1x2", fit_with_everything, tmp_path / "unbroken", 4, 250)
    assert first == second and first[1] < 0.1
    steps = [line.split("\t")[0] for line in (tmp_path / "unbroken/log.tsv").read_text().splitlines()[1:]]
    assert sorted(set(map(int, steps))) == [0, 1, 2, 4, 8, 16, 32, 64, 128, 256, 400, 800]
    on_ranks("1x2", fit_with_everything, tmp_path / "broken", 3, 250)
    assert on_ranks("1x2", fit_with_everything, tmp_path / "broken", 4, 250)[0] == first


def with_a_new_tape_each_step():
    weight, total = tf.Variable(tf.zeros(5000)), 0
    for step in range(4):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(weight) * (rd.rank() + 1) * (step == 0)
        total += rd.DistributedGradientTape(tape, compression=rd.Compression.randomk(0.25)).gradient(loss, weight)
    wide = rd.allreduce(tf.fill([9], 60_000.0), op=rd.Sum, compression=rd.Compression.fp16)
    return np.unique(total).tolist(), float(wide[0]), float(rd.allreduce(1e30, compression=rd.Compression.bf16))


def test_error_feedback_outlives_a_tape_and_its_compressor():
    assert on_ranks("1x2", with_a_new_tape_each_step)[0] == ([1.5], 120_000, pytest.approx(1e30, 0.01))


def save_and_quantize(path):
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3, name="embed")])
    adam = rd.FusedAdam(moments="bfloat16", lazy=["embed"], mean_format=rd.FloatFormat(4, 3), saturate=9.0)
    model.compile(rd.Combined(keras.optimizers.OptimizerMap(adam), global_clipnorm=2.0), "mse")
    model.train_on_batch(np.ones((2, 4)), np.ones((2, 3)))
    model.save(path)
    loaded = keras.models.load_model(path)
    assert loaded.optimizer.optimizers[0].get_config() == adam.get_config() and loaded.optimizer.global_clipnorm == 2
    for each in (model, loaded):
        each.train_on_batch(np.ones((2, 4)), np.ones((2, 3)))
    assert np.array_equal(model.weights[0], loaded.weights[0]) and adam.variables[-1].dtype == "bfloat16"

    @tf.function
    def rounded(values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            result = rd.quantize(values, rd.FloatFormat(5, 10, 16), backward=rd.FloatFormat(8, 7))
        return result, tape.gradient(result, values, values)

    values = tf.random.normal([999])
    for result, dtype in zip(rounded(values), (tf.float16, tf.bfloat16), strict=True):
        assert np.array_equal(result, tf.cast(tf.cast(values, dtype), tf.float32))


def test_the_optimizers_survive_keras_saving_and_quantize_works_in_a_graph(tmp_path):
    on_ranks("1x1", save_and_quantize, tmp_path / "model.keras")


def overflow_in_the_first_group():
    weights = [keras.Variable(np.zeros(5000, "float32"), name=name) for name in ("early", "late")]
    parts = keras.optimizers.OptimizerMap(keras.optimizers.SGD(1.0), {"late": keras.optimizers.SGD(0.5)})
    optimizer = rd.DistributedOptimizer(rd.Combined(parts), compression=rd.Compression.topk(0.1), groups=["late"])
    step = tf.function(lambda early, late: optimizer.apply([tf.fill([5000], early), tf.fill([5000], late)], weights))
    step(tf.constant(9.0), tf.constant(math.inf))
    step(tf.constant(0.0), tf.constant(0.0))
    assert not np.any(weights)

    model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1)])
    parts = keras.optimizers.OptimizerMap(keras.optimizers.SGD(0.1), {".*bias": rd.FusedAdam(0.01)})
    model.compile(rd.DistributedOptimizer(rd.Combined(parts)), "mse")
    callbacks = [
        rd.callbacks.BroadcastGlobalVariablesCallback(0),
        rd.callbacks.LearningRateScheduleCallback(0.1, lambda _: 0.5),
    ]
    model.fit(np.ones((4, 1)), np.ones(4), verbose=0, callbacks=callbacks)
    assert sorted(float(each.learning_rate) for each in model.optimizer.optimizers) == pytest.approx([0.005, 0.05])


def test_no_group_keeps_an_overflowed_steps_gradient_and_a_schedule_keeps_the_rates_proportions():
    on_ranks("1x2", overflow_in_the_first_group)
