"""NumPy expressions and statements. `a` and `b` are matrices of one shape, `v` is a row, `i` holds row numbers, `s` is
a NumPy scalar, `n` an int and `x` a float."""

UNARY = (
    "negative positive square sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan arcsin arccos arctan sinh cosh tanh "
    "arcsinh arccosh arctanh floor ceil trunc deg2rad rad2deg radians degrees sinc abs fabs rint conj sign isnan isinf "
    "isfinite logical_not round nan_to_num copy array asarray ascontiguousarray zeros_like ones_like ravel transpose "
    "squeeze atleast_1d atleast_2d shape ndim size nonzero tril triu trace diff sort"
)
BINARY = (
    "add subtract multiply divide floor_divide mod fmod maximum minimum fmax fmin arctan2 hypot logaddexp copysign "
    "equal not_equal less less_equal greater greater_equal logical_and logical_or logical_xor isclose"
)
REDUCTIONS = "sum mean prod max min amax amin all any ptp var std median nansum nanmean argmax argmin cumsum cumprod"
OPERATORS = "+ - * / // % < <= == != > >="

ELEMENTWISE = [
    *[f"np.{name}(a)" for name in UNARY.split()],
    *[f"np.{name}(a, {other})" for name in BINARY.split() for other in ("v", "n")],
    *[
        text.format(sign)
        for sign in OPERATORS.split()
        for text in ("a {} b", "x {} a", "a {} n", "s {} v", "a.max() {} s")
    ],
    *"""
    -a, +a, abs(a), a ** 2, a ** 0.5, abs(a) ** x, np.reciprocal(a / 2), np.power(a, 3), np.round(a / 3, 2)
    ~i, i & 5, 3 | i, i ^ i.T, i << 2, i >> 1, np.bitwise_and(a > 0, b > 0), ~(a > b)
    np.clip(a, 1, 3), np.clip(a, None, x), a.clip(min=v), np.where(a > 1, a, x), np.where(v, n, b), np.where(a > 1)
    np.float32(a.sum()), np.float64(x) * a, np.int8(3) + a, a.astype(np.float32), a.astype(int), a.astype(b.dtype)
    np.exp(-x) * a, np.sqrt(s * s), np.prod(a.shape), np.clip(x, 0, 1), 2 * a.mean() + 1, a + [1, 2, 3, 4]
    a.dtype == np.float32, a.dtype != b.dtype, a.dtype.kind, a.shape, a.ndim, a.size, isinstance(+a, np.ndarray)
    float(a.mean()) * 2, a[0, 0] + 1, (a + 0)[n, 1].item(), type(a.sum()), np.isscalar(a.sum()), a.real, len(a)
    """.strip().splitlines(),
]
REDUCING = [
    *[f"np.{name}(a{axis})" for name in REDUCTIONS.split() for axis in ("", ", 0", ", axis=-1")],
    *"""
    a.sum(), a.mean(1), a.max(axis=0, keepdims=True), a.std(ddof=1), a.argmax(1), a.any(0), a.cumsum(1), a.prod((0, 1))
    np.sum(a, axis=()), np.sum(a, dtype=np.float32), np.sum(a[None], (0, 2), keepdims=True), a.argmin(keepdims=True)
    np.count_nonzero(a, axis=0), np.argsort(a, kind="stable"), np.searchsorted(np.sort(v), a), np.diff(a, 2, axis=0)
    np.linalg.norm(a), np.linalg.norm(a, axis=1), np.linalg.norm(v, 1), np.linalg.norm(a, np.inf, 0, True)
    a @ b.T, a @ v, v @ v, np.matmul(a.T, b), np.dot(a, v), a.dot(2), np.outer(v, a), np.dot(a, np.stack([b.T, b.T]))
    np.einsum("ij,kj->ik", a, b), np.cross(a[:, :3], v[:3]), np.fft.fftshift(a), np.fft.ifftshift(v)
    np.linalg.inv(g := a.T @ a / 99 + 9 * np.eye(4)), np.linalg.det(g), np.linalg.cholesky(g), np.linalg.solve(g, v)
    np.fft.fft(a), np.fft.irfft(np.fft.rfft(a) * 2), np.fft.ifft(v, 6).real, abs(np.fft.ifft2(np.fft.fft2(a)))
    """.strip().splitlines(),
]
ARRANGING = """
    np.zeros(n), np.ones((2, n), int), np.full((n, 2), x), np.full_like(a, n), np.zeros(a.shape, a.dtype), np.empty(0)
    np.arange(n), np.arange(1, n + 3, 0.5), np.linspace(0, x, n + 1), np.linspace(1, 2, 5, endpoint=False)
    np.eye(n), np.eye(2, 3, k=1, dtype=bool), np.identity(3), np.diag(v, 1), np.meshgrid(v, i), np.empty_like(a).shape
    np.array([[1, 2.5], [3, 4]]), np.array([x, n, s]), np.array([v, v * 2]), np.array(n), np.asarray(a, np.float64)
    np.concatenate([a, b]), np.concatenate((a, v[None]), axis=None), np.stack([a, b], -1), np.append(v, x)
    np.vstack([a, v]), np.hstack((v, i)), np.column_stack([v, v]), np.tile(v, (2, 2)), np.repeat(a, 2, axis=0)
    np.roll(a, n), np.roll(a, (1, -1), (0, 1)), np.pad(a, 1), np.pad(a, ((1, 0), (0, 2)), constant_values=3)
    np.take(a, i, axis=0), np.take(a, 2), np.take_along_axis(a, np.argsort(a, stable=True), 1), a.flatten(), a.copy()
    a.T, a.reshape(-1), a.reshape(2, -1, 1), np.reshape(b, (4, -1)), a.transpose(1, 0), a.ravel(), a.swapaxes(0, 1)
    np.moveaxis(a[None], 0, -1), np.expand_dims(a, 1), a[:1].squeeze(0), np.split(a, 2, 1), np.array_split(v, [1, 3])
    np.flip(a) + 1, np.flipud(a) * b, np.fliplr(a).copy(), a.diagonal() + 1, np.broadcast_to(v, (2, 4)) + 1
    a[0], a[n], a[-1, 1:], a[..., 0], a[None, :, ::2], a[1, 2, ...], (a * 1)[1, -1], a[1:n], [row * 2 for row in a[:2]]
    a[::-1] + b, a[:, 2::-2].sum(0), v[-2:0:-1] * 1, a[::-1, n][::-1] + 1, a[i][::-1] + 1, a[::-1][i]
    a[i], a[:, [0, 2]], a[i, 1], a[i[:, None], [1, 0]], a[None][0, :, [1, 2]], a[a > 1], a[:, v > 1], v[v.argmax()]
""".strip().splitlines()
WRITING = """
    a += b
    a *= 2; b -= v; v //= n
    a[0] = v; a[1:, 0] = n; b[...] = a[::-1]; b[n, 1] = s
    a[1:] = a[:-1]; b[1:] += b[:-1]
    a[a > 1] = 0; b[i[:1]] = v; a[[0, 1], [1, 2]] = [5, 6]; b[:, [2, 0]] += 1
    c = a.T; c[0] = 1; d = b.reshape(-1); d[:2] = 7; e = b.flatten(); e[2] = 9; r = c, d, e
    c = a[0, 0]; a[0, 0] = 9; d = (b * 1)[1]; d += 1; r = c, a[0, 0], d
    c = np.asarray(a); c -= 1; d = np.array(b); d.fill(2); r = c is a, d
    r = np.add(a, b, out=a) is a; np.negative(v, out=b)
    t = torch.from_numpy(a); t.mul_(2); u = torch.tensor(b); b += 1; r = t.numpy(), u.numpy()
    r = torch.as_tensor(v).numpy(), torch.as_tensor(a)[i].numpy(), (torch.ones(2) * (a > 0).sum()).numpy()
""".strip().splitlines()

CASES = [*[f"r = {text.strip()}" for text in (*ELEMENTWISE, *REDUCING, *ARRANGING)], *map(str.strip, WRITING)]
