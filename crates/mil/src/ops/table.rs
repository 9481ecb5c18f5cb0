//! The op table: one row for each op, from which [`OpKind`] is made.
//!
//! A row gives the op's variant, its name in MIL, its [definition](super::OpDef) and its [`Class`]. A *primitive* op
//! reaches the devices, so its row also says how the [`Magnitude`] of its result follows its operands'. A
//! *composite* op is replaced by simpler ones before that matters.
//!
//! Lowering, differentiation and the simulator each match every primitive by name, with no `_` arm. After
//! adding a row, `cargo check --workspace` therefore lists what is left to teach.

use super::kind::{Class, Magnitude, Row, UnknownName, op_table};
use super::{
    activation, compressed, contraction, control, convolution, creation, elementwise, indexing, layout,
    logic, matrix, movement, normalization, ordering, rearranging, recurrent, reduction, resize, training,
    transformer, windows,
};

op_table! {
    undefined {
        // Its value is held by its result, so there is nothing to evaluate.
        Const = "const";
        // Core ML's reader replaces it.
        Classify = "classify";
        // Hardware rules speak of these two.
        CoremlUpdateState = "coreml_update_state";
        NonMaximumSuppression = "non_maximum_suppression";
    }
    "Elementwise" {
        primitive {
            Identity = "identity", elementwise::IDENTITY, Reshape, Bounded;
            Cast = "cast", elementwise::CAST, Elementwise, Proportional(&["x"]);
            Abs = "abs", elementwise::ABS, Elementwise, Proportional(&["x"]);
            Square = "square", elementwise::SQUARE, Elementwise, Other;
            Sign = "sign", elementwise::SIGN, Elementwise, Other;
            Ceil = "ceil", elementwise::CEIL, Elementwise, Other;
            Floor = "floor", elementwise::FLOOR, Elementwise, Other;
            Round = "round", elementwise::ROUND, Elementwise, Other;
            Sqrt = "sqrt", elementwise::SQRT, Elementwise, Other;
            Exp2 = "exp2", elementwise::EXP2, Elementwise, Other;
            Tan = "tan", elementwise::TAN, Elementwise, Other;
            Asin = "asin", elementwise::ASIN, Elementwise, Other;
            Acos = "acos", elementwise::ACOS, Elementwise, Other;
            Atan = "atan", elementwise::ATAN, Elementwise, Other;
            Sinh = "sinh", elementwise::SINH, Elementwise, Other;
            Cosh = "cosh", elementwise::COSH, Elementwise, Other;
            Atanh = "atanh", elementwise::ATANH, Elementwise, Other;
            Exp = "exp", elementwise::EXP, Elementwise, Other;
            Sin = "sin", elementwise::SIN, Elementwise, Other;
            Cos = "cos", elementwise::COS, Elementwise, Other;
            Tanh = "tanh", elementwise::TANH, Elementwise, Other;
            Erf = "erf", elementwise::ERF, Elementwise, Other;
            Relu = "relu", elementwise::RELU, Elementwise, Bounded;
            Sigmoid = "sigmoid", elementwise::SIGMOID, Elementwise, Other;
            Silu = "silu", elementwise::SILU, Elementwise, Other;
            Softplus = "softplus", elementwise::SOFTPLUS, Elementwise, Other;
            Softsign = "softsign", elementwise::SOFTSIGN, Elementwise, Other;
            Rsqrt = "rsqrt", elementwise::RSQRT, Elementwise, Other;
            Inverse = "inverse", elementwise::INVERSE, Elementwise, Other;
            Log = "log", elementwise::LOG, Elementwise, Other;
            Gelu = "gelu", elementwise::GELU, Elementwise, Other;
            Add = "add", elementwise::ADD, Elementwise, Proportional(&["x", "y"]);
            Sub = "sub", elementwise::SUB, Elementwise, Proportional(&["x", "y"]);
            Mul = "mul", elementwise::MUL, Elementwise, Other;
            RealDiv = "real_div", elementwise::REAL_DIV, Elementwise, Other;
            FloorDiv = "floor_div", elementwise::FLOOR_DIV, Elementwise, Other;
            Mod = "mod", elementwise::MOD, Elementwise, Other;
            Pow = "pow", elementwise::POW, Elementwise, Other;
            Maximum = "maximum", elementwise::MAXIMUM, Elementwise, Proportional(&["x", "y"]);
            Minimum = "minimum", elementwise::MINIMUM, Elementwise, Proportional(&["x", "y"]);
            Clip = "clip", activation::CLIP, Elementwise, Other;
            LeakyRelu = "leaky_relu", activation::LEAKY_RELU, Elementwise, Proportional(&["x"]);
        }
        composite {
            Relu6 = "relu6", activation::RELU6, Elementwise;
            LinearActivation = "linear_activation", activation::LINEAR_ACTIVATION, Elementwise;
            SigmoidHard = "sigmoid_hard", activation::SIGMOID_HARD, Elementwise;
            ClampedRelu = "clamped_relu", activation::CLAMPED_RELU, Elementwise;
            ScaledTanh = "scaled_tanh", activation::SCALED_TANH, Elementwise;
            Elu = "elu", activation::ELU, Elementwise;
            ThresholdedRelu = "thresholded_relu", activation::THRESHOLDED_RELU, Elementwise;
            Threshold = "threshold", activation::THRESHOLD, Elementwise;
            Prelu = "prelu", activation::PRELU, Elementwise;
            SoftplusParametric = "softplus_parametric", activation::SOFTPLUS_PARAMETRIC, Elementwise;
        }
    }
    "Comparison and logic" {
        primitive {
            Equal = "equal", logic::EQUAL, Elementwise, Other;
            NotEqual = "not_equal", logic::NOT_EQUAL, Elementwise, Other;
            Less = "less", logic::LESS, Elementwise, Other;
            LessEqual = "less_equal", logic::LESS_EQUAL, Elementwise, Other;
            Greater = "greater", logic::GREATER, Elementwise, Other;
            GreaterEqual = "greater_equal", logic::GREATER_EQUAL, Elementwise, Other;
            LogicalAnd = "logical_and", logic::LOGICAL_AND, Elementwise, Other;
            LogicalOr = "logical_or", logic::LOGICAL_OR, Elementwise, Other;
            LogicalXor = "logical_xor", logic::LOGICAL_XOR, Elementwise, Other;
            LogicalNot = "logical_not", logic::LOGICAL_NOT, Elementwise, Other;
            Select = "select", logic::SELECT, Elementwise, Proportional(&["a", "b"]);
        }
    }
    "Products" {
        primitive {
            Linear = "linear", matrix::LINEAR, Product, Other;
            Matmul = "matmul", matrix::MATMUL, Product, Other;
            Det = "det", matrix::DET, Reduction, Other;
        }
        composite {
            Einsum = "einsum", contraction::EINSUM, Product;
            ScaledDotProductAttention = "scaled_dot_product_attention", contraction::SCALED_DOT_PRODUCT_ATTENTION, Product;
        }
    }
    "Convolution and pooling" {
        primitive {
            Conv = "conv", convolution::CONV, Product, Other;
            ConvTranspose = "conv_transpose", convolution::CONV_TRANSPOSE, Product, Other;
            MaxPool = "max_pool", windows::MAX_POOL, Pooling, Bounded;
            AvgPool = "avg_pool", windows::AVG_POOL, Pooling, Proportional(&["x"]);
            PoolGrad = "pool_grad", windows::POOL_GRAD, Scatter, Other;
            Unfold = "unfold", windows::UNFOLD, Movement, Other;
            UnfoldGrad = "unfold_grad", windows::UNFOLD_GRAD, Scatter, Other;
        }
        composite {
            L2Pool = "l2_pool", windows::L2_POOL, Pooling;
        }
    }
    "Resizing" {
        primitive {
            UpsampleNearestNeighbor = "upsample_nearest_neighbor", resize::UPSAMPLE_NEAREST_NEIGHBOR, Resize, Proportional(&["x"]);
            UpsampleBilinear = "upsample_bilinear", resize::UPSAMPLE_BILINEAR, Resize, Proportional(&["x"]);
            ResizeNearestNeighbor = "resize_nearest_neighbor", resize::RESIZE_NEAREST_NEIGHBOR, Resize, Proportional(&["x"]);
            ResizeBilinear = "resize_bilinear", resize::RESIZE_BILINEAR, Resize, Proportional(&["x"]);
            Resize = "resize", resize::RESIZE, Resize, Proportional(&["x"]);
            Resample = "resample", resize::RESAMPLE, Resampling, Other;
        }
        composite {
            Affine = "affine", resize::AFFINE, Resampling;
        }
    }
    "Reductions and norms" {
        primitive {
            ReduceSum = "reduce_sum", reduction::REDUCE_SUM, Reduction, Proportional(&["x"]);
            ReduceMean = "reduce_mean", reduction::REDUCE_MEAN, Reduction, Proportional(&["x"]);
            ReduceProd = "reduce_prod", reduction::REDUCE_PROD, Reduction, Other;
            ReduceMax = "reduce_max", reduction::REDUCE_MAX, Reduction, Proportional(&["x"]);
            ReduceMin = "reduce_min", reduction::REDUCE_MIN, Reduction, Proportional(&["x"]);
            ReduceL2Norm = "reduce_l2_norm", reduction::REDUCE_L2_NORM, Reduction, Proportional(&["x"]);
            ReduceLogSumExp = "reduce_log_sum_exp", reduction::REDUCE_LOG_SUM_EXP, Reduction, Other;
            Softmax = "softmax", reduction::SOFTMAX, Normalization { passes: 4 }, Other;
            LayerNorm = "layer_norm", reduction::LAYER_NORM, Normalization { passes: 6 }, Other;
            RmsNorm = "rms_norm", reduction::RMS_NORM, Normalization { passes: 4 }, Other;
            Cumsum = "cumsum", ordering::CUMSUM, Ordering, Proportional(&["x"]);
            ReduceArgmax = "reduce_argmax", ordering::REDUCE_ARGMAX, Reduction, Other;
            ReduceArgmin = "reduce_argmin", ordering::REDUCE_ARGMIN, Reduction, Other;
            Argsort = "argsort", ordering::ARGSORT, Ordering, Other;
            Topk = "topk", ordering::TOPK, Ordering, Other;
        }
        composite {
            BatchNorm = "batch_norm", normalization::BATCH_NORM, Elementwise;
            InstanceNorm = "instance_norm", normalization::INSTANCE_NORM, Normalization { passes: 6 };
            L2Norm = "l2_norm", normalization::L2_NORM, Normalization { passes: 3 };
            LocalResponseNorm = "local_response_norm", normalization::LOCAL_RESPONSE_NORM, Normalization { passes: 1 };
            ReduceL1Norm = "reduce_l1_norm", normalization::REDUCE_L1_NORM, Reduction;
            ReduceSumSquare = "reduce_sum_square", normalization::REDUCE_SUM_SQUARE, Reduction;
            ReduceLogSum = "reduce_log_sum", normalization::REDUCE_LOG_SUM, Reduction;
        }
    }
    "Layout" {
        primitive {
            Reshape = "reshape", layout::RESHAPE, Reshape, Bounded;
            ExpandDims = "expand_dims", layout::EXPAND_DIMS, Reshape, Bounded;
            Squeeze = "squeeze", layout::SQUEEZE, Reshape, Bounded;
            Transpose = "transpose", layout::TRANSPOSE, Movement, Bounded;
            SliceBySize = "slice_by_size", layout::SLICE_BY_SIZE, Slice, Bounded;
            SliceByIndex = "slice_by_index", layout::SLICE_BY_INDEX, Slice, Bounded;
            Crop = "crop", layout::CROP, Slice, Bounded;
            Concat = "concat", layout::CONCAT, Movement, Proportional(&["values"]);
            Pad = "pad", movement::PAD, Movement, Other;
            Tile = "tile", movement::TILE, Movement, Proportional(&["x"]);
            SlidingWindows = "sliding_windows", movement::SLIDING_WINDOWS, Movement, Other;
            BandPart = "band_part", movement::BAND_PART, Movement, Other;
            ReverseSequence = "reverse_sequence", movement::REVERSE_SEQUENCE, Movement, Other;
            SliceUpdate = "slice_update", movement::SLICE_UPDATE, Movement, Other;
        }
        composite {
            Split = "split", rearranging::SPLIT, Movement;
            Stack = "stack", rearranging::STACK, Movement;
            Reverse = "reverse", rearranging::REVERSE, Movement;
            Flatten2d = "flatten2d", rearranging::FLATTEN2D, Movement;
            ReshapeLike = "reshape_like", rearranging::RESHAPE_LIKE, Movement;
            PixelShuffle = "pixel_shuffle", rearranging::PIXEL_SHUFFLE, Movement;
            DepthToSpace = "depth_to_space", rearranging::DEPTH_TO_SPACE, Movement;
            PixelUnshuffle = "pixel_unshuffle", rearranging::PIXEL_UNSHUFFLE, Movement;
            SpaceToDepth = "space_to_depth", rearranging::SPACE_TO_DEPTH, Movement;
            SpaceToBatch = "space_to_batch", rearranging::SPACE_TO_BATCH, Movement;
            BatchToSpace = "batch_to_space", rearranging::BATCH_TO_SPACE, Movement;
        }
    }
    "Gather and scatter" {
        primitive {
            Gather = "gather", indexing::GATHER, Gather, Proportional(&["x"]);
            GatherAlongAxis = "gather_along_axis", indexing::GATHER_ALONG_AXIS, Gather, Other;
            GatherNd = "gather_nd", indexing::GATHER_ND, Gather, Other;
            Scatter = "scatter", indexing::SCATTER, Scatter, Other;
            ScatterAlongAxis = "scatter_along_axis", indexing::SCATTER_ALONG_AXIS, Scatter, Other;
            ScatterNd = "scatter_nd", indexing::SCATTER_ND, Scatter, Other;
        }
    }
    "Making tensors" {
        primitive {
            Shape = "shape", creation::SHAPE, Creation, Other;
            Fill = "fill", creation::FILL, Creation, Other;
            Range1d = "range_1d", creation::RANGE_1D, Creation, Other;
            OneHot = "one_hot", creation::ONE_HOT, Creation, Other;
            NonZero = "non_zero", creation::NON_ZERO, Creation, Other;
        }
        composite {
            FillLike = "fill_like", creation::FILL_LIKE, Creation;
        }
    }
    "Recurrent layers" {
        composite {
            Rnn = "rnn", recurrent::RNN, Product;
            Gru = "gru", recurrent::GRU, Product;
            Lstm = "lstm", recurrent::LSTM, Product;
        }
    }
    "Control flow and states" {
        primitive {
            Cond = "cond", control::COND, Control, Other;
            WhileLoop = "while_loop", control::WHILE_LOOP, Control, Other;
            ReadState = "read_state", control::READ_STATE, Control, Other;
            WriteState = "write_state", control::WRITE_STATE, Control, Other;
        }
    }
    "Compression" {
        primitive {
            Quantize = "quantize", compressed::QUANTIZE, Elementwise, Other;
            Dequantize = "dequantize", compressed::DEQUANTIZE, Elementwise, Other;
            DynamicRound = "dynamic_round", compressed::DYNAMIC_ROUND, Fused, Proportional(&["x"]);
            BlockRound = "block_round", compressed::BLOCK_ROUND, Fused, Proportional(&["x"]);
            ConstexprAffineDequantize = "constexpr_affine_dequantize", compressed::CONSTEXPR_AFFINE_DEQUANTIZE, Weight, Other;
            ConstexprBlockwiseShiftScale = "constexpr_blockwise_shift_scale", compressed::CONSTEXPR_BLOCKWISE_SHIFT_SCALE, Weight, Other;
            ConstexprCast = "constexpr_cast", compressed::CONSTEXPR_CAST, Weight, Other;
            ConstexprLutToDense = "constexpr_lut_to_dense", compressed::CONSTEXPR_LUT_TO_DENSE, Weight, Other;
            ConstexprSparseToDense = "constexpr_sparse_to_dense", compressed::CONSTEXPR_SPARSE_TO_DENSE, Weight, Other;
            ConstexprLutToSparse = "constexpr_lut_to_sparse", compressed::CONSTEXPR_LUT_TO_SPARSE, Weight, Other;
            ConstexprSparseBlockwiseShiftScale = "constexpr_sparse_blockwise_shift_scale", compressed::CONSTEXPR_SPARSE_BLOCKWISE_SHIFT_SCALE, Weight, Other;
        }
    }
    "Language models and training" {
        primitive {
            Rope = "rope", transformer::ROPE, Fused, Other;
            CacheWrite = "cache_write", transformer::CACHE_WRITE, Control, Other;
            Attention = "attention", transformer::ATTENTION, Product, Other;
            ShortConv = "short_conv", transformer::SHORT_CONV, Fused, Other;
            DeltaRule = "delta_rule", transformer::DELTA_RULE, Fused, Other;
            CrossEntropy = "cross_entropy", training::CROSS_ENTROPY, Fused, Other;
            CrossEntropyGrad = "cross_entropy_grad", training::CROSS_ENTROPY_GRAD, Fused, Other;
            ActivationGrad = "activation_grad", training::ACTIVATION_GRAD, Elementwise, Other;
            NormGrad = "norm_grad", training::NORM_GRAD, Fused, Other;
        }
    }
}
