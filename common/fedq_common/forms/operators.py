"""The ATen operators that a site allows by default: mathematics on tensors, and nothing else."""

# Each of these is also allowed in place, as `add_`.
_ELEMENTWISE = """
    abs acos acosh add addcdiv addcmul addmm alpha_dropout asin asinh atan atan2 atanh baddbmm
    bernoulli bitwise_and bitwise_not bitwise_or bitwise_xor ceil celu clamp clamp_max clamp_min
    clip copy cos cosh cumprod cumsum detach div divide dropout elu eq erf erfc erfinv exp exp2
    expm1 feature_alpha_dropout feature_dropout fill floor floor_divide fmod frac ge gelu gt
    hardsigmoid hardswish hardtanh index_add index_copy index_fill index_put le leaky_relu lerp log
    log10 log1p log2 logical_and logical_not logical_or logical_xor logit lt masked_fill
    masked_scatter mish mul multiply nan_to_num ne neg normal pow reciprocal relu relu6 remainder
    renorm round rrelu rsqrt scatter scatter_add scatter_reduce selu sigmoid sign silu sin sinh sqrt
    square squeeze sub subtract t tan tanh threshold transpose tril triu true_divide trunc unsqueeze
    xlogy zero
"""
_ARITHMETIC = """
    __and__ __iand__ __ior__ __or__ __xor__ angle complex conj glu hardshrink imag isclose isfinite
    isin isinf isnan log_sigmoid log_softmax logaddexp maximum minimum polar positive prelu real
    rsub softmax softplus softshrink view_as_complex view_as_real where
"""
_LAYERS = """
    _upsample_bicubic2d_aa _upsample_bilinear2d_aa _upsample_nearest_exact1d
    _upsample_nearest_exact2d _weight_norm adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d adaptive_max_pool3d
    affine_grid_generator avg_pool1d avg_pool2d avg_pool3d batch_norm bilinear channel_shuffle
    col2im constant_pad_nd conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d
    convolution embedding embedding_bag embedding_renorm_ grid_sampler group_norm gru gru_cell
    im2col instance_norm layer_norm linear lstm lstm_cell max_pool1d max_pool1d_with_indices
    max_pool2d max_pool2d_with_indices max_pool3d max_pool3d_with_indices max_unpool2d max_unpool3d
    one_hot pad pixel_shuffle pixel_unshuffle rms_norm rnn_relu rnn_relu_cell rnn_tanh rnn_tanh_cell
    scaled_dot_product_attention upsample_bicubic2d upsample_bilinear2d upsample_linear1d
    upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d
"""
_LOSSES = """
    binary_cross_entropy binary_cross_entropy_with_logits cross_entropy_loss huber_loss kl_div
    l1_loss mse_loss nll_loss nll_loss_nd smooth_l1_loss
"""
_PRODUCTS = """
    bmm cdist cosine_similarity dot einsum fft_fft fft_fft2 fft_ifft fft_ifft2 fft_irfft fft_irfft2
    fft_rfft fft_rfft2 matmul mm mv outer pairwise_distance stft tensordot vdot
"""
_REDUCTIONS = """
    all amax amin any argmax argmin argsort bucketize count_nonzero diff item linalg_norm
    linalg_vector_norm logsumexp max mean median min norm prod sort std std_mean sum topk var
    var_mean
"""
_SHAPES = """
    _to_copy alias broadcast_tensors broadcast_to cat chunk clone concat concatenate contiguous diag
    diag_embed diagonal expand expand_as flatten flip gather hstack index index_select mT
    masked_select meshgrid moveaxis movedim narrow numpy_T permute repeat repeat_interleave reshape
    reshape_as roll select select_scatter slice slice_scatter split split_with_sizes stack swapaxes
    sym_numel sym_size take_along_dim tensor_split tile to type_as unbind unflatten unfold
    matrix_H mH unsafe_chunk view view_as vstack
"""
_NEW_TENSORS = """
    arange empty empty_like exponential_ eye full full_like lift_fresh_copy linspace multinomial
    new_empty new_full new_ones new_zeros ones ones_like rand rand_like randint randn randn_like
    randperm scalar_tensor uniform_ zeros zeros_like
"""
_CHECKS = "_assert_async _assert_scalar sym_constrain_range_for_size"

_GROUPS = (_ARITHMETIC, _LAYERS, _LOSSES, _PRODUCTS, _REDUCTIONS, _SHAPES, _NEW_TENSORS, _CHECKS)

ORDINARY = frozenset(
    [f"aten.{name}" for group in _GROUPS for name in group.split()]
    + [f"aten.{name}{suffix}" for name in _ELEMENTWISE.split() for suffix in ("", "_")]
)
