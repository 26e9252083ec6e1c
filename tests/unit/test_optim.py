"""The dense kernels in one process: against torch in float64, torch's own narrow floats, and figures worked by hand."""

import copy
import csv
import io
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import roundel.torch as rd
from roundel import _native
from roundel.comm import back_ends
from roundel.comm.ops import adasum
from roundel.optim import groups, kernels

DEVICE = "cpu"  # The GPU's tests run these too.
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", "simulated"])
def back_end(request, monkeypatch):
    monkeypatch.setattr(back_ends, "for_cpu_tensors", getattr(_native, request.param))


def parameters(*shapes, dtype=torch.float32):
    return [torch.randn(shape, device=DEVICE).to(dtype).requires_grad_() for shape in shapes]


def step_with(optimizer, weights, gradients):
    for weight, gradient in zip(weights, gradients, strict=True):
        weight.grad = None if gradient is None else gradient.to(weight.dtype)
    optimizer.step()


@pytest.mark.parametrize("max_norm", [None, 30.0])
def test_fused_adam_is_adamw_in_float64_after_unscaling_and_clipping(back_end, max_norm):
    weights = parameters((), (0,), (3,), (140_001,), (7, 300), *[(5,)] * 70)
    weights.append(torch.randn(4, 3, 2, 2, device=DEVICE).to(memory_format=torch.channels_last).requires_grad_())
    weights.append(torch.randn(6, 6, device=DEVICE)[::2, 1::2].requires_grad_())
    exact = [each.detach().double().requires_grad_() for each in weights]

    def grouped(some):
        return [{"params": some[:4], "betas": (0.5, 0.9)}, {"params": some[4:], "weight_decay": 0.3}]

    ours = rd.optim.FusedAdam(grouped(weights), 0.01, eps=1e-3, max_norm=max_norm, loss_scale=64)
    theirs = torch.optim.AdamW(grouped(exact), 0.01, eps=1e-3, weight_decay=0)
    for step in range(8):
        gradients = [torch.randn(each.shape, device=DEVICE) * 0.02 * (1 + step) for each in weights]
        gradients[2] = gradients[2] if step % 2 else None
        step_with(ours, weights, [None if each is None else 64 * each for each in gradients])
        for weight, gradient in zip(exact, gradients, strict=True):
            weight.grad = None if gradient is None else gradient.double()
        assert ours.grad_norm == pytest.approx(float(torch.nn.utils.clip_grad_norm_(exact, max_norm or 1e9)), 1e-6)
        theirs.step()
    torch.testing.assert_close([each.double() for each in weights], exact, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES[1:])
@pytest.mark.parametrize("start", [1.0, -3e-6])
def test_16_bit_weights_take_steps_far_below_their_last_place(back_end, dtype, start):
    weight = torch.full((20_000,), start, dtype=dtype, device=DEVICE, requires_grad=True)
    first, rate = weight[0].item(), abs(start) * 1e-4
    optimizer = rd.optim.FusedAdam([weight], rate)
    for _ in range(100):
        step_with(optimizer, [weight], [torch.ones_like(weight)])
    assert (first - weight.double().mean().item()) == pytest.approx(100 * rate, rel=0.02)


def test_each_16_bit_moment_is_unbiased_over_seeds_and_takes_half_the_memory(back_end):
    gradient, totals = torch.rand(64, device=DEVICE) + 0.1, 0
    for seed in range(400):
        (weight,) = parameters((64,))
        optimizer = rd.optim.FusedAdam([weight], moments=torch.bfloat16, seed=seed)
        step_with(optimizer, [weight], [gradient])
        totals += torch.stack([optimizer.state[weight][name] for name in ("exp_avg", "exp_avg_sq")]).double()
    assert optimizer.state[weight]["exp_avg"].nbytes == weight.nbytes / 2
    # Rounding to nearest is off by up to 4e-3.
    torch.testing.assert_close(
        totals / 400, torch.stack([0.1 * gradient, 1e-3 * gradient**2]).double(), rtol=8e-4, atol=0
    )


def test_a_16_bit_square_decays_although_each_step_is_below_its_last_place(back_end):
    (weight,) = parameters((2000,))
    optimizer = rd.optim.FusedAdam([weight], moments="bfloat16")
    for step in range(301):
        step_with(optimizer, [weight], [torch.full_like(weight, step == 0)])
    assert optimizer.state[weight]["exp_avg_sq"].double().mean().item() == pytest.approx(1e-3 * 0.999**300, rel=0.005)


@pytest.mark.parametrize("sparse", [False, True])
def test_lazy_rows_change_only_when_they_have_a_gradient(back_end, sparse):
    (weight,) = parameters((300, 1100))
    exact = weight.detach().double()
    mean, square = torch.zeros_like(exact), torch.zeros_like(exact)
    optimizer = rd.optim.FusedAdam([weight], 0.1, weight_decay=0.1, lazy=True)
    for step in range(1, 5):
        rows = torch.rand(300, device=DEVICE) < 0.3
        gradient = -torch.rand_like(weight).round() * rows[:, None]
        step_with(optimizer, [weight], [gradient.to_sparse(1) if sparse else gradient])
        mean[rows] = 0.9 * mean[rows] + 0.1 * gradient[rows]
        square[rows] = 0.999 * square[rows] + 0.001 * gradient[rows] ** 2
        change = mean / (1 - 0.9**step) / ((square / (1 - 0.999**step)).sqrt() + 1e-8)
        exact[rows] = (0.99 * exact - 0.1 * change)[rows]
    torch.testing.assert_close(weight.double(), exact, rtol=1e-6, atol=1e-6)


@pytest.mark.parametrize("hide_the_scaler", [False, True])
@pytest.mark.parametrize("unscale_first", [False, True])
def test_a_stock_scaler_backs_off_and_the_step_leaves_no_trace(unscale_first, hide_the_scaler):
    def train(make):
        torch.manual_seed(1)
        weights, scales = parameters((50,), (9,)), []
        optimizer, scaler = make(weights), torch.amp.GradScaler(DEVICE, 1024, growth_interval=2)
        if hide_the_scaler:  # As Accelerate's wrapper does.
            optimizer.step = lambda *args, step=optimizer.step, **kwargs: step(*args, **kwargs)
        for factor in (1, math.inf, 2, 3, math.nan, 1):
            optimizer.zero_grad()
            scaler.scale(weights[0].square().sum() + (weights[1] * factor).sum()).backward()
            if unscale_first:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_value_(weights, 1)
            scaler.step(optimizer)
            scaler.update()
            scales.append(scaler.get_scale())
        return weights, scales

    ours = train(lambda weights: rd.optim.FusedAdam(weights, 0.1, eps=0.5))
    torch.testing.assert_close(ours, train(lambda weights: torch.optim.Adam(weights, 0.1, eps=0.5)))
    assert ours[1] == [1024, 512, 512, 1024, 512, 512]


def test_saturation_takes_the_step_and_still_lowers_the_scale_but_a_nan_skips_it(back_end):
    (weight,) = parameters((3,))
    optimizer, scaler = rd.optim.FusedAdam([weight], betas=(0, 0), saturate=80), torch.amp.GradScaler(DEVICE, 8)
    scaler.scale(weight @ torch.tensor([math.inf, -math.inf, 1], device=DEVICE)).backward()
    scaler.step(optimizer)
    scaler.update()
    assert optimizer.state[weight]["exp_avg"].tolist() == [10, -10, 1] and scaler.get_scale() == 4
    before = weight.clone()
    step_with(optimizer, [weight], [torch.tensor([1, math.nan, 1], device=DEVICE)])
    assert optimizer.skipped and weight.equal(before) and optimizer.state[weight]["step"] == 1


def test_state_passes_between_torchs_adam_and_ours_and_keeps_its_dtypes():
    weights = parameters((40,))
    stock = torch.optim.AdamW(weights, 0.1)
    step_with(stock, weights, [torch.randn_like(weights[0])])
    others = copy.deepcopy(weights)
    ours = rd.optim.FusedAdam(others)
    ours.load_state_dict(stock.state_dict())
    gradients = [torch.randn_like(weights[0])]
    step_with(stock, weights, gradients), step_with(ours, others, gradients)
    torch.testing.assert_close(others, weights)

    for dtype, moments in [(torch.bfloat16, torch.float32), (torch.float32, torch.bfloat16)]:
        weights, file = parameters((40,), dtype=dtype), io.BytesIO()
        first = rd.optim.FusedAdam(weights, moments=moments, max_norm=1, mean_format=rd.FloatFormat(5, 5))
        step_with(first, weights, gradients)
        torch.save(first.state_dict(), file)
        second = rd.optim.FusedAdam(weights)
        second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
        torch.testing.assert_close(second.state[weights[0]], first.state[weights[0]], rtol=0, atol=0)
        assert second.param_groups[0]["mean_format"][:2] == (5, 5) and copy.deepcopy(first).max_norm == 1


def test_formats_hold_weights_and_moments_after_each_step(back_end):
    weights = parameters((500,))
    narrow = rd.FloatFormat(5, 2, 16, stochastic=True)
    optimizer = rd.optim.FusedAdam(weights, weight_format=narrow, mean_format=narrow, square_format=narrow)
    step_with(optimizer, weights, [torch.randn_like(weights[0])])
    for values in (weights[0], *(optimizer.state[weights[0]][name] for name in ("exp_avg", "exp_avg_sq"))):
        assert values.any() and values.equal(values.to(torch.float8_e5m2).float())


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda w: rd.optim.FusedAdam(w, moments=torch.float16), "lacks the range"),
        (lambda w: rd.optim.FusedAdam(w, lr=-1), "negative"),
        (lambda w: rd.optim.FusedAdam(w, betas=(1, 0.9)), "below 1"),
        (lambda w: rd.optim.FusedAdam(w, saturate=True), "positive number"),
        (lambda w: rd.optim.FusedAdam([{"params": w, "max_norm": 1}]), "whole optimizer"),
        (lambda w: rd.optim.FusedAdam(w, weight_format=rd.FloatFormat(9, 3)), "from 1 to 8"),
        (lambda w: rd.optim.Combined(rd.optim.FusedAdam(w, max_norm=1)), "give max_norm"),
        (lambda w: rd.optim.Combined(rd.optim.FusedAdam(w), torch.optim.SGD(w)), "twice"),
        (lambda w: rd.quantize(w[0], rd.FloatFormat(4, 3, stochastic=True)), "needs a seed"),
        (lambda w: rd.quantize(w[0].double(), rd.FloatFormat(4, 3)), "not float64"),
        (lambda w: rd.Compression.topk(5), "share of the values"),
    ],
)
def test_a_mistake_is_named(make, words):
    with pytest.raises(ValueError, match=words):
        make(parameters((3,)))


@pytest.mark.parametrize(
    ("dtype", "bits"),
    [(torch.float8_e4m3fn, (4, 3, 8)), (torch.float8_e5m2, (5, 2, 16)), (torch.float16, (5, 10, 16))],
)
def test_quantize_rounds_as_torchs_narrow_floats_do(back_end, dtype, bits):
    every_bfloat = torch.arange(-(2**15), 2**15).short().view(torch.bfloat16).float()  # It holds all the ties.
    values = torch.cat([every_bfloat, torch.randn(99_999) * 2.0 ** torch.randint(-26, 14, (99_999,))]).to(DEVICE)
    values = values[values.abs() <= torch.finfo(dtype).max]
    assert rd.quantize(values, rd.FloatFormat(*bits)).equal(values.to(dtype).float())


def test_quantize_saturates_flushes_and_leaves_an_overflow_to_be_seen(back_end):
    values = torch.tensor([100, -100, 0.3, 0.2, math.inf, math.nan], device=DEVICE)
    result = rd.quantize(values, rd.FloatFormat(2, 1, top_exponent=1, subnormals=False))  # From 0.5 to 3.
    torch.testing.assert_close(result.cpu(), torch.tensor([3, -3, 0.5, 0, math.inf, math.nan]), equal_nan=True)
    assert rd.quantize(torch.tensor([65504.0], device=DEVICE).half(), rd.FloatFormat(8, 3, 100)).item() == 61440


@settings(max_examples=40)
@given(st.integers(2, 6), st.integers(0, 7), st.integers(-40, 40), st.sampled_from([None, 3.0]))
def test_an_adaptive_range_follows_the_values(exponent_bits, fraction_bits, shift, deviations):
    values = torch.randn(300, generator=torch.Generator().manual_seed(shift)).to(DEVICE)
    narrow = rd.FloatFormat(exponent_bits, fraction_bits, deviations=deviations, headroom=1)
    result = rd.quantize(values, narrow)
    assert rd.quantize(values * 2.0**shift, narrow).equal(result * 2.0**shift)
    assert len(result.abs().unique()) <= 2 ** (exponent_bits + fraction_bits)
    assert result.abs().max().item() == pytest.approx(values.abs().max().item(), rel=2.0**-fraction_bits)


def test_stochastic_quantize_is_unbiased_down_to_below_the_smallest_value(back_end):
    values = torch.tensor([1.3, -0.37, 0.01, -1e-3, 7.2], device=DEVICE)
    narrow, many = rd.FloatFormat(3, 2, 3, stochastic=True), values.repeat(100_000, 1)
    results = rd.quantize(many, narrow, seed=1)
    torch.testing.assert_close(results.mean(0), values, rtol=2e-3, atol=2e-4)
    assert results.equal(rd.quantize(many, narrow, seed=1)) and not results.equal(rd.quantize(many, narrow, seed=2))


def test_the_gradient_passes_through_quantize_in_its_own_format():
    (weight,), gradient = parameters((99,)), torch.randn(99, device=DEVICE)
    rd.quantize(weight, rd.FloatFormat(4, 3), backward=rd.FloatFormat(5, 2, 16)).backward(gradient)
    assert weight.grad.equal(gradient.to(torch.float8_e5m2).float())


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 150_000), st.sampled_from([*DTYPES, torch.float64])), max_size=5))
def test_the_norm_is_float64s_whatever_the_order_and_the_threads(kinds):
    tensors, threads = [torch.randn(count, device=DEVICE).to(dtype) for count, dtype in kinds], torch.get_num_threads()
    squares, largest = kernels.measure(tensors, 2.0)
    assert squares == pytest.approx(sum(each.double().clamp(-2, 2).square().sum().item() for each in tensors), 1e-5)
    assert largest == max([each.abs().max().item() for each in tensors if len(each)], default=0)
    torch.set_num_threads(3)
    assert kernels.measure(tensors[::-1], 2.0) == (squares, largest)
    torch.set_num_threads(threads)


def test_a_name_takes_whole_parts_and_groups_go_in_backward_order():
    names = ["embed.weight", "layer_1.bias", "net/layer_1/kernel:0", "layer_10.bias", "layer_1_norm.bias", "a.1.b"]
    chosen = groups.choose(["layer_1", "embed", "bias", "a.1"], names)
    assert chosen == [[1, 2], [0], [3, 4], [5]]
    assert groups.in_backward_order(chosen) == [[5], [3, 4], [1, 2], [0]]
    with pytest.raises(ValueError, match="no parameter's name has 'layer'"):
        groups.choose(["layer"], names)


def test_statistics_count_what_float16_would_lose(tmp_path):
    (weight,), log = parameters((8,)), tmp_path / "new" / "log.tsv"
    weight.grad = torch.tensor([1e5, -math.inf, math.nan, 2.0**-30, 0, 0, 1, -3], device=DEVICE)
    statistics = rd.GradientStatistics(log, every=10)
    rows = [row for step in range(21) for row in statistics.record([("odd\tname", weight)], step)]
    assert [row.step for row in rows] == [0, 1, 2, 4, 8, 10, 20]
    assert rows[0] == (0, "odd\tname", 8, 3 / 8, 1 / 8, 2 / 8, -30, 14, 16)
    logged = list(csv.DictReader(io.StringIO(log.read_text()), dialect="excel-tab"))
    assert len(logged) == 7 and logged[6] == {name: str(value) for name, value in rows[6]._asdict().items()}


@settings(max_examples=40)
@given(st.sampled_from([*DTYPES, torch.float64]), st.sampled_from([1, 7, 999, 300_001]), st.integers(0, 99))
def test_sizes_are_tallied_as_numpy_counts_them(dtype, count, seed):
    random = np.random.default_rng(seed)
    drawn = random.normal(size=count) * 2.0 ** random.integers(-140, 20, count)
    odd = random.choice([0, -0.0, math.inf, -math.inf, math.nan, 65504, 2.0**-24], count)
    values = torch.tensor(np.where(random.random(count) < 0.2, odd, drawn)).to(DEVICE, dtype)
    sizes = values.float().abs().cpu().numpy().astype(np.float64)
    sized = sizes[np.isfinite(sizes) & (sizes > 0)]
    counts = [(sizes < 65504).sum(), (sizes < 2.0**-24).sum(), (sizes == 0).sum(), len(sized)]
    expected = [*counts, sized.sum(), sized.min(initial=math.inf), sized.max(initial=0)]
    spaced = torch.stack([values, values], 1)[:, 0] if seed % 2 else values
    assert kernels.tally(spaced, 2.0**-24, 65504) == pytest.approx(expected, rel=1e-9, abs=0)


def test_a_large_quantized_tensor_can_be_changed_in_place():
    (weight,) = parameters((300, 500))
    rd.quantize(weight, rd.FloatFormat(8, 23, 127)).relu_().sum().backward()
    assert torch.equal(weight.grad, (weight > 0).float())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_adasums_products_are_those_of_float64(dtype):
    values, bounds = torch.randn(2, 2, 1000, dtype=dtype) * 1e25, [0, 0, 1, 17, 17, 1000]
    runs = [pair.double().tensor_split(bounds[1:-1], 1) for pair in values]
    expected = torch.tensor([[[a @ a, a @ b, b @ b] for a, b in each] for each in runs], dtype=torch.float64)
    torch.testing.assert_close(adasum.products_on_cpu(list(map(tuple, values)), bounds), expected)
    torch.testing.assert_close(adasum.products_in_torch(list(map(tuple, values.to(DEVICE))), bounds).cpu(), expected)
