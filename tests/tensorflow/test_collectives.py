import functools
import time

import keras
import numpy as np
import pytest
import tensorflow as tf
import torch
from numpy.testing import assert_allclose, assert_array_equal

import roundel.tensorflow as hvd
from roundel.tensorflow import devices
from tests.launch import on_ranks

MODES = [lambda function: function, tf.function]
REDUCTIONS = {hvd.Sum: np.sum, hvd.Average: np.mean, hvd.Min: np.min, hvd.Max: np.max, hvd.Product: np.prod}


def check_against_numpy():
    random, rank, size = np.random.default_rng(0), hvd.rank(), hvd.size()
    for case in range(24):
        dtype = tf.as_dtype(random.choice(["float32", "float64", "float16", "bfloat16", "int32", "int64", "uint8"]))
        shape = [int(random.choice([0, 1, 5, 1031])), *random.integers(1, 4, random.integers(3)).tolist()]
        values, op = random.integers(0, 4, (size, *shape)), list(REDUCTIONS)[case % 5]
        rows, splits = random.integers(0, shape[0] + 1, size), random.integers(0, shape[0] // size + 1, (size, size))
        name, root = "named" if case % 3 else None, case % size

        def everything(mine):
            results = [
                hvd.allreduce(mine, op=op, name=name),
                hvd.reducescatter(mine, op=op, name=name),
                hvd.broadcast(mine, root, name=name),
                hvd.allgather(mine[: rows[rank]], name=name),
                *hvd.alltoall(mine, splits[rank], name=name),
            ]
            return [each + tf.zeros_like(each) for each in results], [each.shape.as_list() for each in results]

        whole = REDUCTIONS[op](values, 0).astype(dtype.as_numpy_dtype)
        expected = [
            whole,
            np.array_split(whole, size)[rank],
            values[root],
            np.concatenate([theirs[:count] for theirs, count in zip(values, rows, strict=True)]),
            np.concatenate([np.split(values[each], splits[each].cumsum())[rank] for each in range(size)]),
            splits[:, rank],
        ]
        mine = tf.constant(values[rank].astype(dtype.as_numpy_dtype))
        results, shapes = MODES[case % 2](everything)(mine)
        for result, wanted in zip(results, expected, strict=True):
            assert_allclose(np.float64(result), np.float64(wanted), rtol=1e-2 if dtype.size == 2 else 1e-6)
            assert result.shape == wanted.shape
        assert [[int(n) for n in each] for each in shapes[:3]] == [list(each.shape) for each in expected[:3]]
        assert_array_equal(np.float64(mine), values[rank])


@pytest.mark.parametrize("layout", ["1x1", "1x3", "2x2"])
def test_collectives_match_numpy_eagerly_and_in_graphs(layout):
    on_ranks(layout, check_against_numpy)


def check_gradients():
    rank = hvd.rank()
    calls = [
        (lambda x: hvd.allreduce(x, op=hvd.Sum, prescale_factor=2, name="a"), [6, 6]),
        (lambda x: hvd.grouped_allreduce([x, tf.constant([1]), x])[2], [1.5, 1.5]),
        (lambda x: hvd.allgather(x[: rank + 1]) * [1, 2, 3], [[1.5, 0], [3, 4.5]][rank]),
        (lambda x: hvd.broadcast(x, 1), [1.5 * rank] * 2),
        (lambda x: hvd.alltoall(x, [rank, 1])[0], [[2, 0], [1, 2]][rank]),
        (lambda x: hvd.reducescatter(x, op=hvd.Sum), [2, 4]),
        (lambda x: hvd.reducescatter(x), [1, 2]),
    ]
    for call, expected in calls:

        def gradient(x, call=call):
            with tf.GradientTape() as tape:
                tape.watch(x)
                loss = tf.reduce_sum(call(x)) * (rank + 1)
            return tape.gradient(loss, x)

        for mode in MODES:
            assert_allclose(mode(gradient)(tf.ones(2)), expected)
        assert_allclose(gradient(tf.ones(2), tf.function(call)), expected)
    x = tf.Variable(rank + 1.0)
    with tf.GradientTape() as outer:
        with tf.GradientTape() as inner:
            y = hvd.allreduce(x**3, op=hvd.Sum)
        first = inner.gradient(y, x)
    assert (first, outer.gradient(first, x)) == (6 * x**2, 12 * x)


def test_gradients_are_horovods():
    on_ranks("1x2", check_gradients)


def check_order():
    rank, random = hvd.rank(), np.random.default_rng(hvd.rank())
    factor = tf.Variable(1.0)

    @tf.custom_gradient
    def jitter(x):
        def late(value):
            slow = tf.numpy_function(lambda v: time.sleep(random.random() / 200) or v, [value], tf.float32, False)
            return tf.reshape(slow, [])

        return late(x), late

    @tf.custom_gradient
    def summed_backward(x):
        return tf.identity(x), lambda gradient: hvd.allreduce(gradient, op=hvd.Sum)

    @tf.function
    def nested(x):  # It reads a variable, so TensorFlow would run two calls of it side by side.
        return jitter(hvd.allreduce(jitter(summed_backward(x) * factor), op=hvd.Sum))

    @tf.function
    def many(xs):
        direct = [jitter(hvd.allreduce(jitter(x), op=hvd.Sum)) for x in xs[:2]]
        mean = functools.partial(hvd.allreduce, name="in a loop")
        direct += tf.while_loop(lambda n, _: n < 2, lambda n, x: (n + 1, mean(jitter(x))), (0, 2 * xs[2]))[1:]
        return [*direct, nested(xs[3]), nested(xs[4]), tf.cond(xs[5] > 0, lambda: nested(xs[5]), lambda: xs[5])]

    xs = [tf.Variable(each + 1.0) for each in range(6)]
    for _ in range(8):
        with tf.GradientTape() as tape:
            ys = many([tf.identity(x) for x in xs])
            loss = tf.add_n([y * 10**place for place, y in enumerate(ys)])
        assert_allclose(ys, [2, 4, 6, 8, 10, 12])
        assert_allclose(tape.gradient(loss, xs), [2, 20, 200, 4e3, 4e4, 4e5])

    @tf.function
    def by_name(x):
        numbers = range(6)[:: -1 if rank else 1]
        found = {number: hvd.allreduce(x * number, name=f"n{number}") for number in numbers}
        return [found[number] for number in range(6)], hvd.allreduce(found[2])

    for _ in range(5):
        named, last = by_name(tf.constant(rank + 0.5))
        assert_allclose([*named, last], [0, 1, 2, 3, 4, 5, 2])


@pytest.mark.parametrize("threads", [1, 4])
def test_operations_pair_rightly_in_whatever_order_they_become_ready(threads):
    on_ranks("1x2", check_order, env={"TF_NUM_INTEROP_THREADS": threads})


def check_mistakes():
    rank = hvd.rank()
    with pytest.raises(tf.errors.FailedPreconditionError, match=r"rank . sent shape \[.\]") as caught:
        hvd.allreduce(tf.ones(rank + 1))
    assert isinstance(caught.value, hvd.HorovodInternalError)
    for name in (None, "w"):
        with pytest.raises(tf.errors.OpError, match="sent dtype"):
            tf.function(hvd.allreduce)(tf.ones(1, [tf.float32, tf.float64][rank]), name=name)
    with pytest.raises(tf.errors.InvalidArgumentError, match="splits"):
        hvd.alltoall(tf.ones(3))
    with pytest.raises(ValueError, match="not string"):
        hvd.allgather(["a"])
    with pytest.raises(ValueError, match="jit_compile=False"):
        tf.function(hvd.allreduce, jit_compile=True)(tf.ones(1))
    with tf.Graph().as_default(), pytest.raises(RuntimeError, match=r"use tf\.function"):
        hvd.allreduce(tf.ones(1))
    with pytest.raises(hvd.HorovodInternalError, match="sent variables"):
        hvd.broadcast_variables([tf.Variable(0.0)] * rank, 0)
    assert hvd.push_pull(tf.constant(rank * 2.0), "scope") == 1


def test_mistakes_raise_on_every_rank_and_leave_the_engine_usable():
    on_ranks("1x2", check_mistakes)


def check_sets_slices_and_join():
    rank, ends = hvd.rank(), hvd.add_process_set([0, 2])
    assert [hvd.size_op(1), hvd.rank_op(), hvd.process_set_included_op(1)] == [2, rank, int(rank != 1)]
    for mode in MODES:
        slices = tf.IndexedSlices(tf.ones([rank + 1, 2]) * 3, tf.range(rank + 1), tf.constant([4, 2]))
        mean = mode(lambda: hvd.allreduce(slices))()
        assert isinstance(mean, tf.IndexedSlices)
        assert_allclose(tf.convert_to_tensor(mean)[:, 0], [3, 2, 1, 0])
        variables = [tf.Variable([rank, rank]), keras.Variable(float(rank)), tf.Variable(rank == 2)]
        if ends.included():
            mode(lambda: hvd.broadcast_variables(variables, 2, ends))()
            assert [np.min(each.numpy()) for each in variables] == [2, 2, True]
        assert mode(hvd.allreduce)(tf.constant(1 + 2**-12), compression=hvd.Compression.fp16) < 1 + 2**-13
        step = mode(lambda: hvd.allreduce(tf.constant(3.0)))
        assert [step() for _ in range(rank + 1)] == [3, 2, 1][: rank + 1]
        assert mode(hvd.join)() == 2
    assert hvd.allgather_object(hvd.broadcast_object(rank, 1) + rank) == [1, 2, 3]


def test_process_sets_slices_variables_objects_and_join():
    on_ranks("1x3", check_sets_slices_and_join)


def check_pinning():
    gpus, calls = [tf.config.PhysicalDevice(f"/physical_device:GPU:{n}", "GPU") for n in range(2)], []
    tf.config.list_physical_devices = tf.config.get_visible_devices = lambda kind: gpus
    tf.config.get_logical_device_configuration = lambda gpu: None
    tf.config.set_visible_devices = tf.config.experimental.set_memory_growth = lambda *given: calls.append(given)
    hvd.init()
    assert calls == [(gpus[hvd.local_rank()], "GPU"), (gpus[hvd.local_rank()], True)]


def test_init_gives_each_rank_its_local_ranks_gpu_from_a_faked_list():
    on_ranks("2x2", check_pinning, init=False)


def test_only_a_gpus_capsule_is_renumbered():
    capsule = torch.utils.dlpack.to_dlpack(torch.arange(3))
    header = devices._DLTensor.from_address(devices._open_capsule(devices.renumber(capsule, 5), b"dltensor"))
    assert (header.device_type, header.device_id) == (1, 0)
    header.device_type = 2
    assert devices.renumber(capsule, 5) is capsule and header.device_id == 5


def look_at_a_broadcast():
    for count in (1, 100_000):
        x = tf.fill([count], 1.0 + hvd.rank())
        y = hvd.broadcast(x, 0)
        with tf.GradientTape() as tape:
            tape.watch(y)
            total = 2 * y + 100 * x
        assert_array_equal([y, tape.gradient(total, y)], [[1] * count, [2] * count])

        for name in (None, "x"):

            @tf.function
            def sent(x=x, name=name):
                with tf.GradientTape() as tape:
                    tape.watch(x)
                    result = hvd.broadcast(x, 0, name)
                assert tf.get_static_value(result) is None and result.shape == x.shape
                return result, tape.gradient(result, x)

            assert_array_equal(sent(), [[1] * count, [1 - hvd.rank()] * count])


def test_the_roots_result_of_a_broadcast_is_as_new_a_tensor_as_the_others():
    on_ranks("1x2", look_at_a_broadcast)
