//! The rule table: each rule has a program that breaks it and one that just obeys it.

use std::collections::HashSet;

use anekit_compiler::Chip;
use anekit_compiler::rules::{self, Severity};
use anekit_mil::{DType, Function, Tensor, TensorType, blob, text};

const ERROR: Option<Severity> = Some(Severity::Error);
const WARNING: Option<Severity> = Some(Severity::Warning);

/// A rule, a chip, how much it matters there, and a program in the [shorthand](parse), in which each
/// `«a¦b»` is `a` to break the rule and `b` to obey it.
#[rustfmt::skip]
const CASES: &[(&str, &str, Option<Severity>, &str)] = &[
    ("R-IN-ORDER", "m4", WARNING, "h[8] x, h[8] «a¦z»: h[8] y = relu(x = x)"),
    ("R-OUT-ORDER", "m4", WARNING, "h[8] x: h[8] y = relu(x = x); h[8] z = abs(x = x) -> «z, y¦y, z»"),
    ("R-MULTI-IN", "m4", WARNING, "h[8] x«, h[8] z¦»: h[8] y = relu(x = x)"),
    ("R-IN-SIZE", "m4", WARNING, "h[64] x, h[«65¦64»] z: h[64] y = relu(x = x)"),
    ("R-OUT-SIZE", "m4", WARNING, "h[64] x: h[64] y = relu(x = x); h[«128¦64»] z = tile(x = x, reps = i[«2¦1»]) -> y, z"),
    ("R-MIN-WIDTH", "m4", WARNING, "h[«63¦64»] x: h[«63¦64»] y = relu(x = x)"),
    ("R-WIDTH-ALIGN", "m4", WARNING, "h[«72¦80»] x: h[«72¦80»] y = relu(x = x)"),
    ("R-MIN-SURFACE", "m4", WARNING, "h[«383¦384», 64] x: h[«383¦384», 64] y = relu(x = x)"),
    ("R-IO-DTYPE", "m4", ERROR, "tensor<«int32¦fp32», [8]> x: h[8] y = cast(x = x, dtype = s[fp16])"),
    ("R-IO-DTYPE", "m1", ERROR, "tensor<uint8, [8]> x: h[8] y = «cast(x = x, dtype = s[fp16])¦dequantize(input = x, scale = fp16(1))»"),
    ("R-IO-DTYPE", "m1", ERROR, "tensor<bool, [8]> x, h[8] z: «tensor<bool, [8]> y = logical_not(x¦h[8] y = select(a = z, b = z, cond» = x)"),
    ("R-IO-DTYPE", "m2", ERROR, "h[8] x: «int32¦uint16» y = reduce_argmax(x = x, output_dtype = s[«int32¦uint16»])"),
    ("R-STATIC", "m1", ERROR, "h[«?¦1», 8] x: h[«?¦1», 8] y = relu(x = x)"),
    ("R-EMPTY", "m4", ERROR, "«h[8] y:¦h[8] x: h[8] y = mul(x = x, y = fp16(1))»"),
    ("R-PROGRAM-SIZE", "m4", WARNING, "h[1, 50000] x: h[1, «20001¦20000»] y = linear(x = x, weight = w[«20001¦20000», 50000])"),
    ("R-PROGRAM-SIZE", "m4", ERROR, "h[1, 65536] x: h[1, «32768¦1»] y = linear(x = x, weight = w[«32768¦1», 65536])"),
    ("R-LIVE-OUT", "m4", ERROR, "h[8] x: h[8] y = relu(x = x) -> «gone¦y»"),
    ("R-PIXEL", "m1", ERROR, "«pixel_buffer<fp16, [8]>¦h[8]» x: h[8] y = relu(x = x)"),
    ("R-CONST-ATTR", "m4", ERROR, "h[8, 8] x: h[8, 8] y = matmul(x = x, y = x, transpose_x = «false¦bool(false)»)"),
    ("R-RANK", "m5", ERROR, "h[«1, ¦»1, 1, 1, 1, 8] x: h[«1, ¦»1, 1, 1, 1, 8] y = relu(x = x)"),
    ("R-RANK", "m1", ERROR, "h[«1, ¦»1, 1, 8, 8] x: h[«1, ¦»1, 1, 8, 8] y = matmul(x = x, y = x)"),
    ("R-ZERO-DIM", "m4", ERROR, "h[«0¦1»] x: h[«0¦1»] y = relu(x = x)"),
    ("R-ZERO-DIM", "m4", ERROR, "h[«-3¦1»] x: h[1] y = relu(x = x)"),
    ("R-DIM", "m3", ERROR, "h[«16385¦16384»] x: h[«16385¦16384»] y = relu(x = x)"),
    ("R-DIM", "m4", ERROR, "h[«65537¦65536», 1] x: h[«65537¦65536», 1] y = relu(x = x)"),
    ("R-CHANNELS", "m2", ERROR, "h[1, «65537¦65536», 1, 1] x: h[1, «65537¦65536», 1, 1] y = relu(x = x)"),
    ("R-KERNEL-W", "m1", ERROR, "h[1, 1, 1, «14¦13»] x: h[1, 1, 1, 1] y = conv(x = x, weight = w[1, 1, 1, «14¦13»])"),
    ("R-KERNEL-W", "m5", ERROR, "h[1, 1, 1, «16¦15»] x: h[1, 1, 1, 1] y = conv(x = x, weight = w[1, 1, 1, «16¦15»])"),
    ("R-KERNEL-W", "m4", ERROR, "h[1, 1, «16¦15»] x: h[1, 1, 1] y = conv(x = x, weight = w[1, 1, «16¦15»])"),
    ("R-KERNEL-H", "m1", ERROR, "h[1, 1, «30¦29», 1] x: h[1, 1, 1, 1] y = conv(x = x, weight = w[1, 1, «30¦29», 1])"),
    ("R-KERNEL-H", "m3", WARNING, "h[1, 1, «2¦3», 1] x: h[1, 1, «2¦3», 1] y = conv(x = x, weight = w[1, 1, 3, 1], pad_type = s[same])"),
    ("R-KERNEL-H", "m6", ERROR, "h[1, 1, «32¦31», 1] x: h[1, 1, 1, 1] y = conv(x = x, weight = w[1, 1, «32¦31», 1])"),
    ("R-GROUPS", "m1", ERROR, "h[1, 4, 1, 1] x: h[1, «5¦6», 1, 1] y = conv(x = x, weight = w[«5¦6», 2, 1, 1], groups = int32(2))"),
    ("R-CONV3D", "m3", ERROR, "h[1, 1, «2, ¦»2, 2] x: h[1, 1, «2, ¦»2, 2] y = conv(x = x, weight = w[1, 1, «1, ¦»1, 1])"),
    ("R-PAD", "m1", ERROR, "h[1, 1, 1] x: h[«2, 1¦1, 2», 1] y = pad(x = x, pad = i[«1, 0, 0, 0¦0, 0, 1, 0», 0, 0])"),
    ("R-PAD", "m1", WARNING, "h[4] x: h[6] y = pad(x = x, pad = i[1, 1], mode = s[«reflect¦constant»])"),
    ("R-PAD", "m2", None, "h[4] x: h[6] y = pad(x = x, pad = i[1, 1], mode = s[reflect])"),
    ("R-ARG", "m1", ERROR, "h[«2049¦2048»] x: int32 y = reduce_argmax(x = x)"),
    ("R-SOFTMAX-POW2", "m3", WARNING, "h[«257¦256»] x: h[«257¦256»] y = softmax(x = x)"),
    ("R-SOFTMAX-POW2", "m4", None, "h[257] x: h[257] y = softmax(x = x)"),
    ("R-STATE", "m5", ERROR, "«state<h[8]>¦h[8]» x: h[8] y = «read_state(input¦relu(x» = x)"),
    ("R-OP", "m5", ERROR, "h[8] x: h[8] y = «tan¦atan»(x = x)"),
    ("R-OP", "m1", ERROR, "h[1, 1, 2, 2] x: h[1, 1, 2, 2] y = «resample(coordinates = x, ¦relu(»x = x)"),
    ("R-OP", "m5", WARNING, "h[8] x: tensor<fp32, [8]> y = «constexpr_cast(source_val = w[8], output_¦cast(x = x, »dtype = s[fp32])"),
    ("R-OP", "m5", WARNING, "tensor<bool, [8]> x: tensor<bool, [8]> y = logical_«and(y = x, ¦not(»x = x)"),
    ("R-OP", "m2", WARNING, "h[«2049¦2048»] x: h[1] y = gather(x = x, indices = i[0])"),
    ("R-DTYPE", "m4", ERROR, "tensor<«fp32¦fp16», [8]> x: tensor<«fp32¦fp16», [8]> y = relu(x = x)"),
    ("R-DTYPE", "m4", ERROR, "tensor<«fp32¦fp16», [8]> x: tensor<bool, [8]> y = less(x = x, y = x)"),
    ("R-DTYPE", "m4", ERROR, "h[8] x: tensor<«int32¦fp32», [8]> y = cast(x = x, dtype = s[«int32¦fp32»])"),
    ("R-DTYPE", "m4", ERROR, "h[8] x: tensor<fp32, [8]> a = cast(x = x, dtype = s[fp32]); h[8] y = «cast(dtype = s[fp16], x = a¦relu(x = x»)"),
    ("R-TRIG", "m2", ERROR, "h[8] x: h[8] y = «sin¦tanh»(x = x)"),
    ("R-TRIG", "m3", None, "h[8] x: h[8] y = sin(x = x)"),
    ("R-TOPK", "m1", ERROR, "h[8] x, tensor<int32, [1]> z: h[2] y = slice_by_size(x = x, begin = «z¦i[1]», size = i[2])"),
    ("R-TOPK", "m5", ERROR, "h[8] x: h[«4¦5»] y, tensor<int32, [«4¦5»]> z = topk(x = x, k = int32(«4¦5»))"),
    ("R-TOPK", "m6", None, "h[8] x: h[4] y, tensor<int32, [4]> z = topk(x = x, k = int32(4))"),
    ("R-DYN-CONV", "m1", ERROR, "h[«2¦1», 1, 1, 1] x, h[1, 1, 1, 1] z: h[«2¦1», 1, 1, 1] y = conv(x = x, weight = z)"),
    ("R-COMPILE-BATCH", "m1", WARNING, "h[«64¦63», 1, 1, 1] x, h[1, 1, 1, 1] z: h[«64¦63», 1, 1, 1] y = conv(x = x, weight = z)"),
    ("R-SQUARE", "m5", ERROR, "h[«193¦192»] x: h[«193¦192»] a = square(x = x); h[«193¦192»] y = tanh(x = a)"),
    ("R-MUL-ZERO", "m5", ERROR, "h[8] x: fp16 a = reduce_sum(x = x); fp16 y = mul(x = a, y = fp16(«0¦0.5»))"),
    ("R-CONCAT", "m4", WARNING, "h[8] x: int32 a = const()[val = int32(0)]; bool b = const()[val = bool(false)]; h[16] y = concat(values = (x, x), axis = a«¦, interleave = b»)"),
    ("R-MEAN", "m3", WARNING, "h[8] x: fp16 y = reduce_«mean¦sum»(x = x)"),
    ("R-SLICE-INPUT", "m3", WARNING, "h[1, 1, 1, 1] x: h[1, 1, 1, 1] a = conv(x = x, weight = w[1, 1, 1, 1]); h[1, 1, 1, 1] y = slice_by_index(x = «x¦a», begin = i[0, 0, 0, 0], end = i[1, 1, 1, 1])"),
    ("R-QUANT", "m3", WARNING, "tensor<uint8, [8]> x: h[8] y = «cast(x = x, dtype = s[fp16])¦dequantize(input = x, scale = fp16(1))»"),
    ("R-QUANT", "m3", WARNING, "h[1, 2] x: h[1, 2] a = constexpr_«affine_dequantize()[axis = int32(0), quantized_data = tensor<int8, [1, 2]>([[1, 2]]), scale = fp16(1), zero_point = int8(0)]¦blockwise_shift_scale(data = tensor<int8, [1, 2]>([[1, 2]]), scale = w[1, 1])»; h[1, 1] y = linear(x = x, weight = a)"),
    ("R-FAN-IN", "m1", WARNING, "h[1] x: h[«12¦11»] y = concat(values = («x, ¦»x, x, x, x, x, x, x, x, x, x, x), axis = int32(0))"),
    ("R-SLICE-SAT", "m3", WARNING, "h[8] x: h[4] y = slice_by_size(x = x, begin = i[«1¦0»], size = i[4])"),
    ("R-SLICE-SAT", "m4", None, "h[8] x: h[4] y = slice_by_size(x = x, begin = i[1], size = i[4])"),
    ("R-SLICE-CONCAT", "m2", ERROR, "h[8] x: h[4] a = slice_by_size(x = x, begin = i[4], size = i[4]); h[4] b = slice_by_size(x = x, begin = i[«1¦0»], size = i[4]); h[8] y = concat(values = (a, b), axis = int32(0))"),
    ("R-SDPA-MASK", "m4", ERROR, "h[1, 8, 8] x: h[1, 8, 8] y = scaled_dot_product_attention(query = x, key = x, value = x«, attn_mask = x¦»)"),
    ("R-SDPA-SIZE", "m1", WARNING, "h[1, «512¦511», 8] x: h[1, «512¦511», 8] y = scaled_dot_product_attention(query = x, key = x, value = x)"),
    ("R-MAC-RANGE", "m4", WARNING, "h[1, 2] x: h[1, 2] a = tanh(x = x); h[1, 1] y = linear(x = a, weight = h[1, 2]([[16384, «-16384¦-16376»]]))"),
    ("R-INT8-RANGE", "m5", WARNING, "h[1, 2] x: h[1, 2] a = constexpr_blockwise_shift_scale(data = tensor<«int8¦int4», [1, 2]>([[1, 2]]), scale = w[1, 1]); h[1, 1] y = linear(x = x, weight = a)"),
    ("R-UNREAD-INPUT", "m6", ERROR, "h[8] x, h[8] z: h[8] y = add(x = x, y = «x¦z»)"),
    ("R-DEPTH", "a18", ERROR, "h[2, «32769¦32768»] x, h[«32769¦32768», 2] z: h[2, 2] y = matmul(x = x, y = z)"),
    ("R-DEPTH", "m4", WARNING, "h[2, «32769¦32768»] x: h[2, 2] y = linear(x = x, weight = w[2, «32769¦32768»])"),
    ("R-DEPTH", "m2", ERROR, "h[128, «8192¦4096»] x: h[128, 2] y = matmul(x = x, y = w[«8192¦4096», 2])"),
    ("R-POOL", "m7", ERROR, "h[1, 1, 1, 10] x: h[1, 1, 1, «2¦3»] y = max_pool(x = x, kernel_sizes = i[1, «9¦8»])"),
    ("R-POOL", "m4", ERROR, "h[1, 1, 1, «10¦9»] x: h[1, 1, 1, «2¦1»] y = max_pool(x = x, kernel_sizes = i[1, 9])"),
    ("R-POOL", "m1", WARNING, "h[1, 1, 1, «15¦14»] x: h[1, 1, 1, 1] y = avg_pool(x = x, kernel_sizes = i[1, «15¦14»])"),
    ("R-EPSILON", "m1", ERROR, "h[8] x: h[8] y = log(x = x«¦, epsilon = fp16(0)»)"),
    ("R-EPSILON", "m6", ERROR, "h[8] x: h[8] y = rsqrt(x = x«¦, epsilon = fp16(0)»)"),
    ("R-EPSILON", "m4", WARNING, "h[8] x: h[8] y = inverse(x = x«¦, epsilon = fp16(0)»)"),
    ("R-PAD-VALUE", "m4", ERROR, "h[4] x: h[6] y = pad(x = x, pad = i[1, 1]«¦, constant_val = fp16(0)»)"),
    ("R-PAD-RANGE", "m4", WARNING, "h[4] x: h[6] y = pad(x = x, pad = i[1, 1], mode = s[«constant¦reflect»])"),
    ("R-GELU", "m4", WARNING, "h[8] x: h[8] y = gelu(x = x«¦, mode = s[EXACT]»)"),
    ("R-TILE", "m5", WARNING, "h[8] x: h[16] y = «tile(x = x, reps = i[2])¦concat(values = (x, x), axis = int32(0))»"),
    ("R-CONST-DIVISOR", "m4", ERROR, "h[8] x: h[8] y = real_div(x = x, y = «w[8]¦fp16(2)»)"),
    ("R-CONST-EXPONENT", "m5", ERROR, "h[8] x: h[8] y = pow(x = x, y = «w[8]¦x»)"),
    ("R-ROUND-SCALE", "m5", ERROR, "h[8] x: h[8] a = floor(x = x); h[8] y = mul(x = «fp16(2)¦w[8]», y = a)"),
    ("R-MATMUL-1X1", "m5", ERROR, "h[4, 1, «1¦2»] x, h[4, «1¦2», 1] z: h[4, 1, 1] y = matmul(x = x, y = z)"),
    ("R-MATMUL-SAME", "m5", WARNING, "h[8, 8] x, h[8, 8] z: h[8, 8] y = matmul(x = x, y = «x¦z»)"),
    ("R-CONCAT-CONST", "m4", WARNING, "h[8] x: h[24] y = concat(values = (w[8], x, «w[8]¦x»), axis = int32(0))"),
    ("R-CONCAT-SLICES", "m4", WARNING, "h[8] x: h[2] a = slice_by_size(x = x, begin = i[1], size = i[2]); h[3] b = slice_by_size(x = x, begin = i[«1¦2»], size = i[3]); h[5] y = concat(values = (a, b), axis = int32(0))"),
    ("R-OUT-READ", "m5", WARNING, "h[8] x: h[8] y = relu(x = x); h[8] z = abs(x = «y¦x») -> y, z"),
    ("R-BLOCK-SCALES", "m4", WARNING, "h[1, 4] x: h[2, 4] a = constexpr_blockwise_shift_scale(data = tensor<int8, [2, 4]>([1, 2, 3, 4, 5, 6, 7, 8]), scale = w[2, «2¦1»]); h[1, 2] y = linear(x = x, weight = a)"),
    ("R-BLOCK-SCALES", "m5", ERROR, "h[1, 4] x: h[2, 4] a = constexpr_blockwise_shift_scale(data = tensor<int4, [2, 4]>([1, 2, 3, 4, 5, 6, 7, 0]), scale = w[2, «2¦1»]); h[1, 2] y = linear(x = x, weight = a)"),
    ("R-BLOCK-OFFSET", "m5", ERROR, "h[1, 2] x: h[1, 2] a = constexpr_blockwise_shift_scale(data = tensor<«uint8¦int8», [1, 2]>([[1, 2]]), scale = w[1, 1]); h[1, 1] y = linear(x = x, weight = a)"),
    ("R-TABLE-INPUTS", "m6", ERROR, "h[1, 2] x: h[2, 2] a = constexpr_lut_to_dense(indices = tensor<uint1, [2, 2]>([0, 1, 1, 0]), lut = w[«1, 2¦2, 1», 2, 1]); h[1, 2] y = linear(x = x, weight = a)"),
];

/// Replaces each `OPEN...CLOSE`.
fn expand(text: &str, [open, close]: [&str; 2], replace: impl Fn(&str) -> String) -> String {
    let mut parts = text.split(open);
    let first = parts.next().unwrap().to_string();
    parts.fold(first, |done, part| {
        let (inner, rest) = part.split_once(close).unwrap();
        done + &replace(inner) + rest
    })
}

/// Reads `inputs: op; op -> outputs`, where the output is `y` by default. `h[shape]` is an fp16 type,
/// `w[shape]` a weight, `i[list]` integers and `s[word]` a string.
fn parse(shorthand: &str) -> anekit_mil::Result<Function> {
    let text = expand(shorthand, ["i[", "]"], |list| {
        format!("tensor<int32, [{}]>([{list}])", list.split(',').count())
    });
    let text = expand(&text, ["s[", "]"], |word| format!("string({word:?})"));
    let blob = r#"BLOBFILE(path = string("@model_path/w"), offset = uint64(64))"#;
    let text = expand(&text, ["w[", "]"], |shape| format!("h[{shape}]({blob})"));
    let text = expand(&text, ["h[", "]"], |shape| format!("tensor<fp16, [{shape}]>"));
    let (inputs, rest) = text.split_once(':').unwrap();
    let (ops, outputs) = rest.split_once("->").unwrap_or((rest, "y"));
    let end = if ops.is_empty() { "" } else { ";" };
    let program = format!("program(1.3) {{ func main<ios18>({inputs}) {{ {ops}{end} }} -> ({outputs}); }}");
    Ok(text::parse(&program)?.functions.remove(0))
}

fn severity(function: anekit_mil::Result<Function>, id: &str, chip: &str) -> Option<Severity> {
    let chip = chip.parse().unwrap();
    match function {
        Ok(function) => {
            rules::check(&function, chip).iter().find(|found| found.rule.id == id).map(|found| found.severity)
        }
        Err(error) => {
            let rule = rules::broken_by(&error, chip).filter(|rule| rule.id == id);
            rule.unwrap_or_else(|| panic!("{id}: {error}")).severity(chip)
        }
    }
}

#[test]
fn each_rule_fires_just_past_its_limit() {
    for &(id, chip, expected, template) in CASES {
        let found = [0, 1].map(|side| {
            let program =
                expand(template, ["«", "»"], |choice| choice.split('¦').nth(side).unwrap().into());
            severity(parse(&program), id, chip)
        });
        assert_eq!(found, [expected, None], "{id} on {chip}: {template}");
    }
    let tested: HashSet<_> = CASES.iter().map(|case| case.0).collect();
    let untested: Vec<_> = rules::all().map(|rule| rule.id).filter(|id| !tested.contains(id)).collect();
    assert_eq!(untested, ["R-PORTS", "R-BLOB-OFFSET", "R-BLOB-HEADER"], "these have tests of their own");
}

#[test]
fn a_request_has_at_most_255_inputs() {
    let found = [256, 255].map(|count| {
        let others: String = (1..count).map(|index| format!(", h[1] x{index}")).collect();
        severity(parse(&format!("h[1] x{others}: h[1] y = relu(x = x)")), "R-PORTS", "m4")
    });
    assert_eq!(found, [ERROR, None]);
}

#[test]
fn a_blob_is_named_by_a_truthful_record() {
    let ty = TensorType::new(DType::Fp16, [64]);
    let mut writer = blob::BlobWriter::default();
    let record = writer.push(&Tensor::zeros(ty.clone())).unwrap();
    let file = writer.finish().to_vec();
    let broken = |file: &[u8], offset| {
        let error = blob::read(&anekit_mil::Bytes::new(file.to_vec()), offset, &ty).err()?;
        Some(rules::broken_by(&error, "m4".parse().unwrap()).unwrap().id)
    };
    assert_eq!([broken(&file, record), broken(&file, record + 64)], [None, Some("R-BLOB-OFFSET")]);
    for field in [8, 16] {
        let mut file = file.clone();
        file[record as usize + field..][..8].fill(0);
        assert_eq!(broken(&file, record), Some("R-BLOB-HEADER"));
    }
}

#[test]
fn the_manual_lists_every_rule() {
    let manual =
        std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/engine.md")).unwrap();
    let row = |rule: &rules::Rule| {
        let chips = |level| {
            let chips = (1..=Chip::LATEST_GENERATION).map(|generation| format!("M{generation}"));
            let chips: Vec<_> = chips.filter(|chip| rule.severity(chip.parse().unwrap()) == level).collect();
            if chips.len() == usize::from(Chip::LATEST_GENERATION) { "all".into() } else { chips.join(" ") }
        };
        format!(
            "| {} | {} | {} | {} | {} |\n",
            rule.id,
            chips(ERROR),
            chips(WARNING),
            rule.statement,
            rule.evidence
        )
    };
    let table: String = rules::all().map(row).collect();
    assert!(manual.contains(&table), "docs/engine.md should hold:\n{table}");
}
