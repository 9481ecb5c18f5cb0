// The interface of anekit 0.1.0, written by tests/release/surface.py. Do not edit it.

mod BenchOptions {
    fn new() -> (anekit::BenchOptions,) { exactly!(anekit::BenchOptions::new()) }
    fn package(this: anekit::BenchOptions, a1: impl Into<std::path::PathBuf>) -> (anekit::BenchOptions,) { exactly!(anekit::BenchOptions::package(this, a1)) }
    fn quick(this: anekit::BenchOptions, a1: bool) -> (anekit::BenchOptions,) { exactly!(anekit::BenchOptions::quick(this, a1)) }
    fn suite(this: anekit::BenchOptions, a1: anekit::Suite) -> (anekit::BenchOptions,) { exactly!(anekit::BenchOptions::suite(this, a1)) }
    fn trace(this: anekit::BenchOptions, a1: bool) -> (anekit::BenchOptions,) { exactly!(anekit::BenchOptions::trace(this, a1)) }
    fn traits_0<'any>(this: anekit::BenchOptions) -> impl Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod BenchResult {
    fn field_suite(this: &anekit::BenchResult) -> (&anekit::Suite,) { exactly!(&this.suite) }
    fn field_device(this: &anekit::BenchResult) -> (&anekit::Device,) { exactly!(&this.device) }
    fn field_measured(this: &anekit::BenchResult) -> (&bool,) { exactly!(&this.measured) }
    fn field_name(this: &anekit::BenchResult) -> (&String,) { exactly!(&this.name) }
    fn field_size(this: &anekit::BenchResult) -> (&Option<f64>,) { exactly!(&this.size) }
    fn field_size_unit(this: &anekit::BenchResult) -> (&Option<&'static str>,) { exactly!(&this.size_unit) }
    fn field_unit(this: &anekit::BenchResult) -> (&Option<&'static str>,) { exactly!(&this.unit) }
    fn field_median(this: &anekit::BenchResult) -> (&Option<f64>,) { exactly!(&this.median) }
    fn field_low(this: &anekit::BenchResult) -> (&Option<f64>,) { exactly!(&this.low) }
    fn field_high(this: &anekit::BenchResult) -> (&Option<f64>,) { exactly!(&this.high) }
    fn field_samples(this: &anekit::BenchResult) -> (&usize,) { exactly!(&this.samples) }
    fn field_rate(this: &anekit::BenchResult) -> (&Option<f64>,) { exactly!(&this.rate) }
    fn field_rate_unit(this: &anekit::BenchResult) -> (&Option<&'static str>,) { exactly!(&this.rate_unit) }
    fn field_intensity(this: &anekit::BenchResult) -> (&Option<f64>,) { exactly!(&this.intensity) }
    fn field_note(this: &anekit::BenchResult) -> (&Option<String>,) { exactly!(&this.note) }
    fn field_skipped(this: &anekit::BenchResult) -> (&Option<String>,) { exactly!(&this.skipped) }
    fn field_error(this: &anekit::BenchResult) -> (&Option<String>,) { exactly!(&this.error) }
    fn traits_0<'any>(this: anekit::BenchResult) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Benchmark {
    fn field_device(this: &anekit::Benchmark) -> (&anekit::Device,) { exactly!(&this.device) }
    fn field_chip(this: &anekit::Benchmark) -> (&anekit::Chip,) { exactly!(&this.chip) }
    fn field_measured(this: &anekit::Benchmark) -> (&bool,) { exactly!(&this.measured) }
    fn field_quick(this: &anekit::Benchmark) -> (&bool,) { exactly!(&this.quick) }
    fn field_results(this: &anekit::Benchmark) -> (&Vec<anekit::BenchResult>,) { exactly!(&this.results) }
    fn failures<'this>(this: &'this anekit::Benchmark) -> (impl Iterator<Item = &'this anekit::BenchResult>,) { exactly!(anekit::Benchmark::failures(this)) }
    fn to_html<'this>(this: &'this anekit::Benchmark) -> (String,) { exactly!(anekit::Benchmark::to_html(this)) }
    fn to_json<'this>(this: &'this anekit::Benchmark) -> (String,) { exactly!(anekit::Benchmark::to_json(this)) }
    fn traits_0<'any>(this: anekit::Benchmark) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod BlobInfo {
    fn field_offset(this: &anekit::BlobInfo) -> (&u64,) { exactly!(&this.offset) }
    fn field_dtype(this: &anekit::BlobInfo) -> (&String,) { exactly!(&this.dtype) }
    fn field_elements(this: &anekit::BlobInfo) -> (&Option<u64>,) { exactly!(&this.elements) }
    fn field_bytes(this: &anekit::BlobInfo) -> (&u64,) { exactly!(&this.bytes) }
    fn traits_0<'any>(this: anekit::BlobInfo) -> impl Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Bound {
    fn variants(this: anekit::Bound) {
        match this {
            anekit::Bound::Arithmetic => {}
            anekit::Bound::WeightStream => {}
            anekit::Bound::ActivationStream => {}
            anekit::Bound::Dispatch => {}
            anekit::Bound::Host => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Bound) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Breakdown {
    fn iter<'this>(this: &'this anekit::Breakdown) -> (impl Iterator<Item = (anekit::Bound, f64,)>,) { exactly!(anekit::Breakdown::iter(this)) }
    fn ms<'this>(this: &'this anekit::Breakdown, a1: anekit::Bound) -> (f64,) { exactly!(anekit::Breakdown::ms(this, a1)) }
    fn traits_0<'any>(this: anekit::Breakdown) -> impl Clone + Copy + Default + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Cache {
    fn clear<'this>(this: &'this anekit::Cache) -> (anekit::Result<()>,) { exactly!(anekit::Cache::clear(this)) }
    fn entries<'this>(this: &'this anekit::Cache) -> (anekit::Result<Vec<anekit::CacheEntry>>,) { exactly!(anekit::Cache::entries(this)) }
    fn folder<'this>(this: &'this anekit::Cache) -> (&'this std::path::Path,) { exactly!(anekit::Cache::folder(this)) }
    fn limit<'this>(this: &'this anekit::Cache) -> (u64,) { exactly!(anekit::Cache::limit(this)) }
    fn open() -> (anekit::Result<anekit::Cache>,) { exactly!(anekit::Cache::open()) }
    fn traits_0<'any>(this: anekit::Cache) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod CacheEntry {
    fn field_kind(this: &anekit::CacheEntry) -> (&String,) { exactly!(&this.kind) }
    fn field_description(this: &anekit::CacheEntry) -> (&String,) { exactly!(&this.description) }
    fn field_path(this: &anekit::CacheEntry) -> (&std::path::PathBuf,) { exactly!(&this.path) }
    fn field_bytes(this: &anekit::CacheEntry) -> (&u64,) { exactly!(&this.bytes) }
    fn traits_0<'any>(this: anekit::CacheEntry) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Cause {
    fn variants(this: anekit::Cause) {
        match this {
            anekit::Cause::Overflow => {}
            anekit::Cause::Underflow => {}
            anekit::Cause::SumCeiling => {}
            anekit::Cause::LostProducts => {}
            anekit::Cause::SliceSaturation => {}
            anekit::Cause::Int8Saturation => {}
            anekit::Cause::TableError => {}
            anekit::Cause::MaskIgnored => {}
            anekit::Cause::WrongElements => {}
            anekit::Cause::BlockScales => {}
            anekit::Cause::Rounding => {}
            anekit::Cause::Rejected => {}
            anekit::Cause::Unexplained => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Cause) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Check {
    fn field_chips(this: &anekit::Check) -> (&Vec<anekit::Chip>,) { exactly!(&this.chips) }
    fn field_findings(this: &anekit::Check) -> (&Vec<anekit::Finding>,) { exactly!(&this.findings) }
    fn field_plans(this: &anekit::Check) -> (&Vec<anekit::PlanSummary>,) { exactly!(&this.plans) }
    fn ok<'this>(this: &'this anekit::Check) -> (bool,) { exactly!(anekit::Check::ok(this)) }
    fn to_html<'this>(this: &'this anekit::Check) -> (String,) { exactly!(anekit::Check::to_html(this)) }
    fn to_json<'this>(this: &'this anekit::Check) -> (String,) { exactly!(anekit::Check::to_json(this)) }
    fn traits_0<'any>(this: anekit::Check) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display { this }
}

mod Chip {
    fn traits_0<'any>(this: anekit::Chip) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err = anekit::Error> { this }
}

mod Content {
    fn variants(this: anekit::Content) {
        match this {
            anekit::Content::Model { 0: _ } => {}
            anekit::Content::Weights { blobs: _ } => {}
            anekit::Content::Hwx { 0: _ } => {}
            anekit::Content::E5 { 0: _ } => {}
            _ => {}
        }
    }
    fn Model_0(this: anekit::Content) -> (anekit::ModelInfo,) { exactly!(match this { anekit::Content::Model { 0: field, .. } => field, _ => panic!() }) }
    fn Weights_blobs(this: anekit::Content) -> (Vec<anekit::BlobInfo>,) { exactly!(match this { anekit::Content::Weights { blobs: field, .. } => field, _ => panic!() }) }
    fn Hwx_0(this: anekit::Content) -> (anekit::Hwx,) { exactly!(match this { anekit::Content::Hwx { 0: field, .. } => field, _ => panic!() }) }
    fn E5_0(this: anekit::Content) -> (anekit::E5,) { exactly!(match this { anekit::Content::E5 { 0: field, .. } => field, _ => panic!() }) }
    fn traits_0<'any>(this: anekit::Content) -> impl Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Cost {
    fn field_compiles(this: &anekit::Cost) -> (&usize,) { exactly!(&this.compiles) }
    fn field_dispatches(this: &anekit::Cost) -> (&usize,) { exactly!(&this.dispatches) }
    fn field_engine_mac_fraction(this: &anekit::Cost) -> (&f64,) { exactly!(&this.engine_mac_fraction) }
    fn field_host_bytes(this: &anekit::Cost) -> (&u64,) { exactly!(&this.host_bytes) }
    fn traits_0<'any>(this: anekit::Cost) -> impl Clone + Copy + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod DType {
    fn variants(this: anekit::DType) {
        match this {
            anekit::DType::Bool => {}
            anekit::DType::Fp16 => {}
            anekit::DType::Bf16 => {}
            anekit::DType::Fp32 => {}
            anekit::DType::Fp64 => {}
            anekit::DType::Int8 => {}
            anekit::DType::Int16 => {}
            anekit::DType::Int32 => {}
            anekit::DType::Int64 => {}
            anekit::DType::UInt8 => {}
            anekit::DType::UInt16 => {}
            anekit::DType::UInt32 => {}
            anekit::DType::UInt64 => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::DType) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Device {
    fn variants(this: anekit::Device) {
        match this {
            anekit::Device::Auto => {}
            anekit::Device::Ane => {}
            anekit::Device::Sim => {}
            anekit::Device::Cpu => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Device) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err = anekit::Error> { this }
}

mod Divergence {
    fn field_name(this: &anekit::Divergence) -> (&String,) { exactly!(&this.name) }
    fn field_op(this: &anekit::Divergence) -> (&String,) { exactly!(&this.op) }
    fn field_line(this: &anekit::Divergence) -> (&Option<usize>,) { exactly!(&this.line) }
    fn field_cause(this: &anekit::Divergence) -> (&anekit::Cause,) { exactly!(&this.cause) }
    fn field_message(this: &anekit::Divergence) -> (&String,) { exactly!(&this.message) }
    fn field_fix(this: &anekit::Divergence) -> (&String,) { exactly!(&this.fix) }
    fn traits_0<'any>(this: anekit::Divergence) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod E5 {
    fn field_tables(this: &anekit::E5) -> (&usize,) { exactly!(&this.tables) }
    fn field_strings(this: &anekit::E5) -> (&Vec<String>,) { exactly!(&this.strings) }
    fn field_build_info(this: &anekit::E5) -> (&std::collections::BTreeMap<String, String>,) { exactly!(&this.build_info) }
    fn field_dispatches(this: &anekit::E5) -> (&Vec<anekit::E5Dispatch>,) { exactly!(&this.dispatches) }
    fn traits_0<'any>(this: anekit::E5) -> impl Clone + Default + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod E5Dispatch {
    fn field_function(this: &anekit::E5Dispatch) -> (&String,) { exactly!(&this.function) }
    fn field_index(this: &anekit::E5Dispatch) -> (&u32,) { exactly!(&this.index) }
    fn field_kind(this: &anekit::E5Dispatch) -> (&String,) { exactly!(&this.kind) }
    fn traits_0<'any>(this: anekit::E5Dispatch) -> impl Clone + Eq + Ord + PartialEq + PartialOrd + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Embedder {
    const fn DEFAULT() -> (&'static str,) { exactly!(anekit::Embedder::DEFAULT) }
    fn device<'this>(this: &'this anekit::Embedder) -> (anekit::Device,) { exactly!(anekit::Embedder::device(this)) }
    fn dimensions<'this>(this: &'this anekit::Embedder) -> (usize,) { exactly!(anekit::Embedder::dimensions(this)) }
    fn embed<'this>(this: &'this mut anekit::Embedder, a1: &[impl AsRef<str>]) -> (anekit::Result<Vec<anekit::Embedding>>,) { exactly!(anekit::Embedder::embed(this, a1)) }
    fn embed_tokens<'this>(this: &'this mut anekit::Embedder, a1: &[impl AsRef<[u32]>]) -> (anekit::Result<Vec<anekit::Embedding>>,) { exactly!(anekit::Embedder::embed_tokens(this, a1)) }
    fn load(a0: impl AsRef<std::path::Path>, a1: &anekit::Options) -> (anekit::Result<anekit::Embedder>,) { exactly!(anekit::Embedder::load(a0, a1)) }
    fn max_tokens<'this>(this: &'this anekit::Embedder) -> (usize,) { exactly!(anekit::Embedder::max_tokens(this)) }
    fn traits_0<'any>(this: anekit::Embedder) -> impl Send + Unpin { this }
}

mod Embedding {
    fn field_vector(this: &anekit::Embedding) -> (&Vec<f32>,) { exactly!(&this.vector) }
    fn field_tokens(this: &anekit::Embedding) -> (&usize,) { exactly!(&this.tokens) }
    fn field_truncated(this: &anekit::Embedding) -> (&bool,) { exactly!(&this.truncated) }
    fn traits_0<'any>(this: anekit::Embedding) -> impl Clone + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod EntrySummary {
    fn field_name(this: &anekit::EntrySummary) -> (&String,) { exactly!(&this.name) }
    fn field_dispatches(this: &anekit::EntrySummary) -> (&usize,) { exactly!(&this.dispatches) }
    fn field_engine_mac_fraction(this: &anekit::EntrySummary) -> (&f64,) { exactly!(&this.engine_mac_fraction) }
    fn field_host_ops(this: &anekit::EntrySummary) -> (&Vec<anekit::HostOp>,) { exactly!(&this.host_ops) }
    fn traits_0<'any>(this: anekit::EntrySummary) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Error {
    fn kind<'this>(this: &'this anekit::Error) -> (anekit::ErrorKind,) { exactly!(anekit::Error::kind(this)) }
    fn traits_0<'any>(this: anekit::Error) -> impl Clone + Send + Sync + Unpin + std::error::Error + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod ErrorKind {
    fn variants(this: anekit::ErrorKind) {
        match this {
            anekit::ErrorKind::Input => {}
            anekit::ErrorKind::System => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::ErrorKind) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Estimate {
    fn field_model(this: &anekit::Estimate) -> (&String,) { exactly!(&this.model) }
    fn field_chip(this: &anekit::Estimate) -> (&anekit::Chip,) { exactly!(&this.chip) }
    fn field_route(this: &anekit::Estimate) -> (&anekit::Route,) { exactly!(&this.route) }
    fn field_entry(this: &anekit::Estimate) -> (&String,) { exactly!(&this.entry) }
    fn field_ms(this: &anekit::Estimate) -> (&f64,) { exactly!(&this.ms) }
    fn field_ms_low(this: &anekit::Estimate) -> (&f64,) { exactly!(&this.ms_low) }
    fn field_ms_high(this: &anekit::Estimate) -> (&f64,) { exactly!(&this.ms_high) }
    fn field_millijoules(this: &anekit::Estimate) -> (&f64,) { exactly!(&this.millijoules) }
    fn field_bound(this: &anekit::Estimate) -> (&anekit::Bound,) { exactly!(&this.bound) }
    fn field_breakdown(this: &anekit::Estimate) -> (&anekit::Breakdown,) { exactly!(&this.breakdown) }
    fn field_dispatches(this: &anekit::Estimate) -> (&usize,) { exactly!(&this.dispatches) }
    fn field_weight_bytes(this: &anekit::Estimate) -> (&u64,) { exactly!(&this.weight_bytes) }
    fn field_weight_stream_ms(this: &anekit::Estimate) -> (&f64,) { exactly!(&this.weight_stream_ms) }
    fn field_chip_tflops(this: &anekit::Estimate) -> (&f64,) { exactly!(&this.chip_tflops) }
    fn field_chip_gb_per_s(this: &anekit::Estimate) -> (&f64,) { exactly!(&this.chip_gb_per_s) }
    fn field_tokens(this: &anekit::Estimate) -> (&Option<usize>,) { exactly!(&this.tokens) }
    fn field_steps(this: &anekit::Estimate) -> (&Vec<anekit::StepEstimate>,) { exactly!(&this.steps) }
    fn field_layers(this: &anekit::Estimate) -> (&Vec<anekit::LayerEstimate>,) { exactly!(&this.layers) }
    fn field_prefill(this: &anekit::Estimate) -> (&Option<Box<anekit::Estimate>>,) { exactly!(&this.prefill) }
    fn to_html<'this>(this: &'this anekit::Estimate) -> (String,) { exactly!(anekit::Estimate::to_html(this)) }
    fn to_json<'this>(this: &'this anekit::Estimate) -> (String,) { exactly!(anekit::Estimate::to_json(this)) }
    fn tokens_per_s<'this>(this: &'this anekit::Estimate) -> (Option<f64>,) { exactly!(anekit::Estimate::tokens_per_s(this)) }
    fn traits_0<'any>(this: anekit::Estimate) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod EstimateOptions {
    fn host_copy(this: anekit::EstimateOptions, a1: bool) -> (anekit::EstimateOptions,) { exactly!(anekit::EstimateOptions::host_copy(this, a1)) }
    fn new() -> (anekit::EstimateOptions,) { exactly!(anekit::EstimateOptions::new()) }
    fn route(this: anekit::EstimateOptions, a1: anekit::Route) -> (anekit::EstimateOptions,) { exactly!(anekit::EstimateOptions::route(this, a1)) }
    fn traits_0<'any>(this: anekit::EstimateOptions) -> impl Clone + Copy + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Event {
    fn variants<'a>(this: anekit::Event<'a>) {
        match this {
            anekit::Event::Note { 0: _ } => {}
            anekit::Event::Download { file: _, done: _, total: _, .. } => {}
            anekit::Event::Compile { done: _, total: _, .. } => {}
            _ => {}
        }
    }
    fn Note_0<'a>(this: anekit::Event<'a>) -> (&'a str,) { exactly!(match this { anekit::Event::Note { 0: field, .. } => field, _ => panic!() }) }
    fn Download_file<'a>(this: anekit::Event<'a>) -> (&'a str,) { exactly!(match this { anekit::Event::Download { file: field, .. } => field, _ => panic!() }) }
    fn Download_done<'a>(this: anekit::Event<'a>) -> (u64,) { exactly!(match this { anekit::Event::Download { done: field, .. } => field, _ => panic!() }) }
    fn Download_total<'a>(this: anekit::Event<'a>) -> (u64,) { exactly!(match this { anekit::Event::Download { total: field, .. } => field, _ => panic!() }) }
    fn Compile_done<'a>(this: anekit::Event<'a>) -> (usize,) { exactly!(match this { anekit::Event::Compile { done: field, .. } => field, _ => panic!() }) }
    fn Compile_total<'a>(this: anekit::Event<'a>) -> (usize,) { exactly!(match this { anekit::Event::Compile { total: field, .. } => field, _ => panic!() }) }
    fn traits_0<'any, 'a>(this: anekit::Event<'a>) -> impl Clone + Copy + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Finding {
    fn field_rule(this: &anekit::Finding) -> (&String,) { exactly!(&this.rule) }
    fn field_severity(this: &anekit::Finding) -> (&anekit::Severity,) { exactly!(&this.severity) }
    fn field_chip(this: &anekit::Finding) -> (&anekit::Chip,) { exactly!(&this.chip) }
    fn field_name(this: &anekit::Finding) -> (&String,) { exactly!(&this.name) }
    fn field_op(this: &anekit::Finding) -> (&Option<String>,) { exactly!(&this.op) }
    fn field_line(this: &anekit::Finding) -> (&Option<usize>,) { exactly!(&this.line) }
    fn field_message(this: &anekit::Finding) -> (&String,) { exactly!(&this.message) }
    fn field_fix(this: &anekit::Finding) -> (&String,) { exactly!(&this.fix) }
    fn field_evidence(this: &anekit::Finding) -> (&Option<String>,) { exactly!(&this.evidence) }
    fn traits_0<'any>(this: anekit::Finding) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Finish {
    fn variants(this: anekit::Finish) {
        match this {
            anekit::Finish::End => {}
            anekit::Finish::MaxTokens => {}
            anekit::Finish::Context => {}
            anekit::Finish::Stopped => {}
            anekit::Finish::StopSequence => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Finish) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod FunctionInfo {
    fn field_name(this: &anekit::FunctionInfo) -> (&String,) { exactly!(&this.name) }
    fn field_opset(this: &anekit::FunctionInfo) -> (&String,) { exactly!(&this.opset) }
    fn field_inputs(this: &anekit::FunctionInfo) -> (&Vec<anekit::ValueInfo>,) { exactly!(&this.inputs) }
    fn field_outputs(this: &anekit::FunctionInfo) -> (&Vec<anekit::ValueInfo>,) { exactly!(&this.outputs) }
    fn field_operations(this: &anekit::FunctionInfo) -> (&usize,) { exactly!(&this.operations) }
    fn field_op_counts(this: &anekit::FunctionInfo) -> (&std::collections::BTreeMap<String, usize>,) { exactly!(&this.op_counts) }
    fn field_class_labels(this: &anekit::FunctionInfo) -> (&Vec<String>,) { exactly!(&this.class_labels) }
    fn traits_0<'any>(this: anekit::FunctionInfo) -> impl Clone + Default + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod GenerateOptions {
    fn cancel_on(this: anekit::GenerateOptions, a1: std::sync::Arc<std::sync::atomic::AtomicBool>) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::cancel_on(this, a1)) }
    fn ignore_eos(this: anekit::GenerateOptions, a1: bool) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::ignore_eos(this, a1)) }
    fn max_tokens(this: anekit::GenerateOptions, a1: usize) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::max_tokens(this, a1)) }
    fn new() -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::new()) }
    fn penalties(this: anekit::GenerateOptions, a1: f32, a2: f32) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::penalties(this, a1, a2)) }
    fn seed(this: anekit::GenerateOptions, a1: u64) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::seed(this, a1)) }
    fn stop(this: anekit::GenerateOptions, a1: impl Into<String>) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::stop(this, a1)) }
    fn temperature(this: anekit::GenerateOptions, a1: f32) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::temperature(this, a1)) }
    fn top_k(this: anekit::GenerateOptions, a1: usize) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::top_k(this, a1)) }
    fn top_p(this: anekit::GenerateOptions, a1: f32) -> (anekit::GenerateOptions,) { exactly!(anekit::GenerateOptions::top_p(this, a1)) }
    fn traits_0<'any>(this: anekit::GenerateOptions) -> impl Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Generation {
    fn field_text(this: &anekit::Generation) -> (&String,) { exactly!(&this.text) }
    fn field_prompt_tokens(this: &anekit::Generation) -> (&Vec<u32>,) { exactly!(&this.prompt_tokens) }
    fn field_cached_tokens(this: &anekit::Generation) -> (&usize,) { exactly!(&this.cached_tokens) }
    fn field_tokens(this: &anekit::Generation) -> (&Vec<u32>,) { exactly!(&this.tokens) }
    fn field_finish(this: &anekit::Generation) -> (&anekit::Finish,) { exactly!(&this.finish) }
    fn field_prefill_tokens_per_s(this: &anekit::Generation) -> (&Option<f64>,) { exactly!(&this.prefill_tokens_per_s) }
    fn field_decode_tokens_per_s(this: &anekit::Generation) -> (&Option<f64>,) { exactly!(&this.decode_tokens_per_s) }
    fn traits_0<'any>(this: anekit::Generation) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Graph {
    fn add<'this>(this: &'this mut anekit::Graph, a1: anekit::Value, a2: anekit::Value) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::add(this, a1, a2)) }
    fn constant<'this>(this: &'this mut anekit::Graph, a1: &anekit::Tensor) -> (anekit::Value,) { exactly!(anekit::Graph::constant(this, a1)) }
    fn cross_entropy<'this>(this: &'this mut anekit::Graph, a1: anekit::Value, a2: anekit::Value) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::cross_entropy(this, a1, a2)) }
    fn dtype<'this>(this: &'this anekit::Graph, a1: anekit::Value) -> (anekit::Result<anekit::DType>,) { exactly!(anekit::Graph::dtype(this, a1)) }
    fn input<'this>(this: &'this mut anekit::Graph, a1: &str, a2: anekit::DType, a3: &[usize]) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::input(this, a1, a2, a3)) }
    fn linear<'this>(this: &'this mut anekit::Graph, a1: anekit::Value, a2: anekit::Value, a3: Option<anekit::Value>) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::linear(this, a1, a2, a3)) }
    fn matmul<'this>(this: &'this mut anekit::Graph, a1: anekit::Value, a2: anekit::Value) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::matmul(this, a1, a2)) }
    fn mul<'this>(this: &'this mut anekit::Graph, a1: anekit::Value, a2: anekit::Value) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::mul(this, a1, a2)) }
    fn new() -> (anekit::Graph,) { exactly!(anekit::Graph::new()) }
    fn op<'this, 'a>(this: &'this mut anekit::Graph, a1: &str, a2: impl IntoIterator<Item = (&'a str, anekit::Operand,)>) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::op(this, a1, a2)) }
    fn output<'this>(this: &'this mut anekit::Graph, a1: &str, a2: anekit::Value) -> (anekit::Result<()>,) { exactly!(anekit::Graph::output(this, a1, a2)) }
    fn parameter<'this>(this: &'this mut anekit::Graph, a1: &str, a2: &anekit::Tensor) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::parameter(this, a1, a2)) }
    fn relu<'this>(this: &'this mut anekit::Graph, a1: anekit::Value) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::relu(this, a1)) }
    fn shape<'this>(this: &'this anekit::Graph, a1: anekit::Value) -> (anekit::Result<&'this [usize]>,) { exactly!(anekit::Graph::shape(this, a1)) }
    fn softmax<'this>(this: &'this mut anekit::Graph, a1: anekit::Value) -> (anekit::Result<anekit::Value>,) { exactly!(anekit::Graph::softmax(this, a1)) }
    fn to_mil<'this>(this: &'this anekit::Graph) -> (String,) { exactly!(anekit::Graph::to_mil(this)) }
    fn traits_0<'any>(this: anekit::Graph) -> impl Default + Send + Sync + Unpin { this }
}

mod HostOp {
    fn field_name(this: &anekit::HostOp) -> (&String,) { exactly!(&this.name) }
    fn field_op(this: &anekit::HostOp) -> (&String,) { exactly!(&this.op) }
    fn field_reason(this: &anekit::HostOp) -> (&String,) { exactly!(&this.reason) }
    fn traits_0<'any>(this: anekit::HostOp) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Hwx {
    fn field_chip(this: &anekit::Hwx) -> (&String,) { exactly!(&this.chip) }
    fn field_compiler(this: &anekit::Hwx) -> (&String,) { exactly!(&this.compiler) }
    fn field_options(this: &anekit::Hwx) -> (&Vec<String>,) { exactly!(&this.options) }
    fn field_ports(this: &anekit::Hwx) -> (&Vec<anekit::HwxPort>,) { exactly!(&this.ports) }
    fn field_segments(this: &anekit::Hwx) -> (&Vec<anekit::HwxSegment>,) { exactly!(&this.segments) }
    fn field_tasks(this: &anekit::Hwx) -> (&Vec<anekit::HwxTask>,) { exactly!(&this.tasks) }
    fn traits_0<'any>(this: anekit::Hwx) -> impl Clone + Default + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod HwxPort {
    fn field_name(this: &anekit::HwxPort) -> (&String,) { exactly!(&this.name) }
    fn field_direction(this: &anekit::HwxPort) -> (&&'static str,) { exactly!(&this.direction) }
    fn field_dtype(this: &anekit::HwxPort) -> (&String,) { exactly!(&this.dtype) }
    fn field_shape(this: &anekit::HwxPort) -> (&[u32; 4],) { exactly!(&this.shape) }
    fn field_strides(this: &anekit::HwxPort) -> (&[u64; 4],) { exactly!(&this.strides) }
    fn field_bytes(this: &anekit::HwxPort) -> (&u64,) { exactly!(&this.bytes) }
    fn field_address(this: &anekit::HwxPort) -> (&Option<u64>,) { exactly!(&this.address) }
    fn traits_0<'any>(this: anekit::HwxPort) -> impl Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod HwxRegisters {
    fn field_address(this: &anekit::HwxRegisters) -> (&u32,) { exactly!(&this.address) }
    fn field_unit(this: &anekit::HwxRegisters) -> (&Option<&'static str>,) { exactly!(&this.unit) }
    fn field_values(this: &anekit::HwxRegisters) -> (&Vec<u32>,) { exactly!(&this.values) }
    fn traits_0<'any>(this: anekit::HwxRegisters) -> impl Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod HwxSection {
    fn field_name(this: &anekit::HwxSection) -> (&String,) { exactly!(&this.name) }
    fn field_address(this: &anekit::HwxSection) -> (&u64,) { exactly!(&this.address) }
    fn field_bytes(this: &anekit::HwxSection) -> (&u64,) { exactly!(&this.bytes) }
    fn field_offset(this: &anekit::HwxSection) -> (&u32,) { exactly!(&this.offset) }
    fn traits_0<'any>(this: anekit::HwxSection) -> impl Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod HwxSegment {
    fn field_name(this: &anekit::HwxSegment) -> (&String,) { exactly!(&this.name) }
    fn field_address(this: &anekit::HwxSegment) -> (&u64,) { exactly!(&this.address) }
    fn field_bytes(this: &anekit::HwxSegment) -> (&u64,) { exactly!(&this.bytes) }
    fn field_file_bytes(this: &anekit::HwxSegment) -> (&u64,) { exactly!(&this.file_bytes) }
    fn field_sections(this: &anekit::HwxSegment) -> (&Vec<anekit::HwxSection>,) { exactly!(&this.sections) }
    fn traits_0<'any>(this: anekit::HwxSegment) -> impl Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod HwxTask {
    fn field_offset(this: &anekit::HwxTask) -> (&u64,) { exactly!(&this.offset) }
    fn field_bytes(this: &anekit::HwxTask) -> (&u64,) { exactly!(&this.bytes) }
    fn field_input(this: &anekit::HwxTask) -> (&Option<[u32; 3]>,) { exactly!(&this.input) }
    fn field_output(this: &anekit::HwxTask) -> (&Option<[u32; 3]>,) { exactly!(&this.output) }
    fn field_registers(this: &anekit::HwxTask) -> (&Vec<anekit::HwxRegisters>,) { exactly!(&this.registers) }
    fn traits_0<'any>(this: anekit::HwxTask) -> impl Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Inspection {
    fn field_format(this: &anekit::Inspection) -> (&&'static str,) { exactly!(&this.format) }
    fn field_content(this: &anekit::Inspection) -> (&anekit::Content,) { exactly!(&this.content) }
    fn traits_0<'any>(this: anekit::Inspection) -> impl Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod LanguageModel {
    const fn DEFAULT() -> (&'static str,) { exactly!(anekit::LanguageModel::DEFAULT) }
    fn context<'this>(this: &'this anekit::LanguageModel) -> (usize,) { exactly!(anekit::LanguageModel::context(this)) }
    fn device<'this>(this: &'this anekit::LanguageModel) -> (anekit::Device,) { exactly!(anekit::LanguageModel::device(this)) }
    fn generate<'this>(this: &'this mut anekit::LanguageModel, a1: &anekit::Prompt, a2: &anekit::GenerateOptions) -> (anekit::Result<anekit::Generation>,) { exactly!(anekit::LanguageModel::generate(this, a1, a2)) }
    fn has_chat_template<'this>(this: &'this anekit::LanguageModel) -> (bool,) { exactly!(anekit::LanguageModel::has_chat_template(this)) }
    fn load(a0: impl AsRef<std::path::Path>, a1: &anekit::Options) -> (anekit::Result<anekit::LanguageModel>,) { exactly!(anekit::LanguageModel::load(a0, a1)) }
    fn plan<'this>(this: &'this anekit::LanguageModel) -> (Option<&'this anekit::PlanSummary>,) { exactly!(anekit::LanguageModel::plan(this)) }
    fn score<'this>(this: &'this mut anekit::LanguageModel, a1: &str, a2: Option<usize>) -> (anekit::Result<anekit::Score>,) { exactly!(anekit::LanguageModel::score(this, a1, a2)) }
    fn set_adapter<'this>(this: &'this mut anekit::LanguageModel, a1: impl AsRef<std::path::Path>) -> (anekit::Result<()>,) { exactly!(anekit::LanguageModel::set_adapter(this, a1)) }
    fn stream<'this>(this: &'this mut anekit::LanguageModel, a1: &anekit::Prompt, a2: &anekit::GenerateOptions, a3: impl FnMut(&str) -> std::ops::ControlFlow<()>) -> (anekit::Result<anekit::Generation>,) { exactly!(anekit::LanguageModel::stream(this, a1, a2, a3)) }
    fn tokenize<'this>(this: &'this anekit::LanguageModel, a1: &anekit::Prompt) -> (anekit::Result<Vec<u32>>,) { exactly!(anekit::LanguageModel::tokenize(this, a1)) }
    fn traits_0<'any>(this: anekit::LanguageModel) -> impl Send + Unpin { this }
}

mod LayerAccuracy {
    fn field_name(this: &anekit::LayerAccuracy) -> (&String,) { exactly!(&this.name) }
    fn field_op(this: &anekit::LayerAccuracy) -> (&String,) { exactly!(&this.op) }
    fn field_error(this: &anekit::LayerAccuracy) -> (&f64,) { exactly!(&this.error) }
    fn field_largest(this: &anekit::LayerAccuracy) -> (&f64,) { exactly!(&this.largest) }
    fn field_headroom(this: &anekit::LayerAccuracy) -> (&f64,) { exactly!(&this.headroom) }
    fn field_cause(this: &anekit::LayerAccuracy) -> (&Option<anekit::Cause>,) { exactly!(&this.cause) }
    fn traits_0<'any>(this: anekit::LayerAccuracy) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod LayerEstimate {
    fn field_name(this: &anekit::LayerEstimate) -> (&String,) { exactly!(&this.name) }
    fn field_op(this: &anekit::LayerEstimate) -> (&String,) { exactly!(&this.op) }
    fn field_step(this: &anekit::LayerEstimate) -> (&usize,) { exactly!(&this.step) }
    fn field_host_reason(this: &anekit::LayerEstimate) -> (&Option<String>,) { exactly!(&this.host_reason) }
    fn field_ms(this: &anekit::LayerEstimate) -> (&f64,) { exactly!(&this.ms) }
    fn field_millijoules(this: &anekit::LayerEstimate) -> (&f64,) { exactly!(&this.millijoules) }
    fn field_bound(this: &anekit::LayerEstimate) -> (&anekit::Bound,) { exactly!(&this.bound) }
    fn field_macs(this: &anekit::LayerEstimate) -> (&u64,) { exactly!(&this.macs) }
    fn field_bytes(this: &anekit::LayerEstimate) -> (&u64,) { exactly!(&this.bytes) }
    fn traits_0<'any>(this: anekit::LayerEstimate) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Message {
    fn field_role(this: &anekit::Message) -> (&String,) { exactly!(&this.role) }
    fn field_content(this: &anekit::Message) -> (&String,) { exactly!(&this.content) }
    fn new(a0: impl Into<String>, a1: impl Into<String>) -> (anekit::Message,) { exactly!(anekit::Message::new(a0, a1)) }
    fn traits_0<'any>(this: anekit::Message) -> impl Clone + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Model {
    fn class_labels<'this>(this: &'this anekit::Model) -> (&'this [String],) { exactly!(anekit::Model::class_labels(this)) }
    fn device<'this>(this: &'this anekit::Model) -> (anekit::Device,) { exactly!(anekit::Model::device(this)) }
    fn from_graph(a0: &anekit::Graph, a1: &anekit::Options) -> (anekit::Result<anekit::Model>,) { exactly!(anekit::Model::from_graph(a0, a1)) }
    fn from_mil(a0: &str, a1: &anekit::Options) -> (anekit::Result<anekit::Model>,) { exactly!(anekit::Model::from_mil(a0, a1)) }
    fn input_names<'this>(this: &'this anekit::Model) -> (Vec<&'this str>,) { exactly!(anekit::Model::input_names(this)) }
    fn inputs<'this>(this: &'this anekit::Model) -> (&'this [anekit::Port],) { exactly!(anekit::Model::inputs(this)) }
    fn load(a0: impl AsRef<std::path::Path>, a1: &anekit::Options) -> (anekit::Result<anekit::Model>,) { exactly!(anekit::Model::load(a0, a1)) }
    fn outputs<'this>(this: &'this anekit::Model) -> (&'this [anekit::Port],) { exactly!(anekit::Model::outputs(this)) }
    fn plan<'this>(this: &'this anekit::Model) -> (Option<&'this anekit::PlanSummary>,) { exactly!(anekit::Model::plan(this)) }
    fn prepare<'this>(this: &'this mut anekit::Model, a1: &[(&str, anekit::Tensor,)]) -> (anekit::Result<()>,) { exactly!(anekit::Model::prepare(this, a1)) }
    fn reset<'this>(this: &'this mut anekit::Model) -> ((),) { exactly!(anekit::Model::reset(this)) }
    fn run<'this>(this: &'this mut anekit::Model, a1: &[(&str, anekit::Tensor,)]) -> (anekit::Result<anekit::Outputs>,) { exactly!(anekit::Model::run(this, a1)) }
    fn traits_0<'any>(this: anekit::Model) -> impl Send + Unpin { this }
}

mod ModelInfo {
    fn field_functions(this: &anekit::ModelInfo) -> (&Vec<anekit::FunctionInfo>,) { exactly!(&this.functions) }
    fn field_default_function(this: &anekit::ModelInfo) -> (&Option<String>,) { exactly!(&this.default_function) }
    fn field_stages(this: &anekit::ModelInfo) -> (&usize,) { exactly!(&this.stages) }
    fn field_build_info(this: &anekit::ModelInfo) -> (&std::collections::BTreeMap<String, String>,) { exactly!(&this.build_info) }
    fn field_weight_bytes(this: &anekit::ModelInfo) -> (&usize,) { exactly!(&this.weight_bytes) }
    fn field_missing_files(this: &anekit::ModelInfo) -> (&Vec<String>,) { exactly!(&this.missing_files) }
    fn field_problems(this: &anekit::ModelInfo) -> (&Vec<String>,) { exactly!(&this.problems) }
    fn traits_0<'any>(this: anekit::ModelInfo) -> impl Clone + Default + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod OpTime {
    fn field_op(this: &anekit::OpTime) -> (&String,) { exactly!(&this.op) }
    fn field_name(this: &anekit::OpTime) -> (&String,) { exactly!(&this.name) }
    fn field_calls(this: &anekit::OpTime) -> (&u64,) { exactly!(&this.calls) }
    fn field_time(this: &anekit::OpTime) -> (&std::time::Duration,) { exactly!(&this.time) }
    fn traits_0<'any>(this: anekit::OpTime) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Operand {
    fn traits_0<'any>(this: anekit::Operand) -> impl Clone + From<&'any str> + From<Vec<anekit::Value>> + From<Vec<i32>> + From<anekit::Tensor> + From<anekit::Value> + From<bool> + From<f32> + From<i32> + Send + Sync + Unpin + std::fmt::Debug { this }
}

mod Options {
    fn adapter(this: anekit::Options, a1: impl Into<std::path::PathBuf>) -> (anekit::Options,) { exactly!(anekit::Options::adapter(this, a1)) }
    fn as_is(this: anekit::Options, a1: bool) -> (anekit::Options,) { exactly!(anekit::Options::as_is(this, a1)) }
    fn cache(this: anekit::Options, a1: bool) -> (anekit::Options,) { exactly!(anekit::Options::cache(this, a1)) }
    fn chip(this: anekit::Options, a1: anekit::Chip) -> (anekit::Options,) { exactly!(anekit::Options::chip(this, a1)) }
    fn context(this: anekit::Options, a1: usize) -> (anekit::Options,) { exactly!(anekit::Options::context(this, a1)) }
    fn device(this: anekit::Options, a1: anekit::Device) -> (anekit::Options,) { exactly!(anekit::Options::device(this, a1)) }
    fn function(this: anekit::Options, a1: impl Into<String>) -> (anekit::Options,) { exactly!(anekit::Options::function(this, a1)) }
    fn hardware_time(this: anekit::Options, a1: bool) -> (anekit::Options,) { exactly!(anekit::Options::hardware_time(this, a1)) }
    fn layers_per_program(this: anekit::Options, a1: usize) -> (anekit::Options,) { exactly!(anekit::Options::layers_per_program(this, a1)) }
    fn new() -> (anekit::Options,) { exactly!(anekit::Options::new()) }
    fn on_event(this: anekit::Options, a1: impl Fn(anekit::Event<'_>) + Send + Sync + 'static) -> (anekit::Options,) { exactly!(anekit::Options::on_event(this, a1)) }
    fn placement(this: anekit::Options, a1: anekit::Placement) -> (anekit::Options,) { exactly!(anekit::Options::placement(this, a1)) }
    fn profile(this: anekit::Options, a1: &anekit::Profile) -> (anekit::Options,) { exactly!(anekit::Options::profile(this, a1)) }
    fn runtime(this: anekit::Options, a1: anekit::Runtime) -> (anekit::Options,) { exactly!(anekit::Options::runtime(this, a1)) }
    fn shape(this: anekit::Options, a1: impl Into<String>, a2: &[usize]) -> (anekit::Options,) { exactly!(anekit::Options::shape(this, a1, a2)) }
    fn threads(this: anekit::Options, a1: usize) -> (anekit::Options,) { exactly!(anekit::Options::threads(this, a1)) }
    fn weights(this: anekit::Options, a1: anekit::Weights) -> (anekit::Options,) { exactly!(anekit::Options::weights(this, a1)) }
    fn traits_0<'any>(this: anekit::Options) -> impl Clone + Default + Send + Sync + Unpin + std::fmt::Debug { this }
}

mod Outputs {
    fn get<'this>(this: &'this anekit::Outputs, a1: &str) -> (Option<&'this anekit::Tensor>,) { exactly!(anekit::Outputs::get(this, a1)) }
    fn iter<'this>(this: &'this anekit::Outputs) -> (impl Iterator<Item = (&'this str, &'this anekit::Tensor,)>,) { exactly!(anekit::Outputs::iter(this)) }
    fn traits_0<'any>(this: anekit::Outputs) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::ops::Index<&'any str, Output = anekit::Tensor> { this }
}

mod Placement {
    fn variants(this: anekit::Placement) {
        match this {
            anekit::Placement::Auto => {}
            anekit::Placement::Engine => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Placement) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err = anekit::Error> { this }
}

mod PlanSummary {
    fn field_chip(this: &anekit::PlanSummary) -> (&anekit::Chip,) { exactly!(&this.chip) }
    fn field_programs(this: &anekit::PlanSummary) -> (&Vec<String>,) { exactly!(&this.programs) }
    fn field_entries(this: &anekit::PlanSummary) -> (&Vec<anekit::EntrySummary>,) { exactly!(&this.entries) }
    fn traits_0<'any>(this: anekit::PlanSummary) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Port {
    fn dtype<'this>(this: &'this anekit::Port) -> (anekit::DType,) { exactly!(anekit::Port::dtype(this)) }
    fn is_image<'this>(this: &'this anekit::Port) -> (bool,) { exactly!(anekit::Port::is_image(this)) }
    fn name<'this>(this: &'this anekit::Port) -> (&'this str,) { exactly!(anekit::Port::name(this)) }
    fn shape<'this>(this: &'this anekit::Port) -> (Option<&'this [Option<usize>]>,) { exactly!(anekit::Port::shape(this)) }
    fn traits_0<'any, 'de>(this: anekit::Port) -> impl serde::Deserialize<'de> { this }
    fn traits_1<'any>(this: anekit::Port) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Profile {
    fn by_name<'this>(this: &'this anekit::Profile) -> (Vec<anekit::OpTime>,) { exactly!(anekit::Profile::by_name(this)) }
    fn by_op<'this>(this: &'this anekit::Profile) -> (Vec<anekit::OpTime>,) { exactly!(anekit::Profile::by_op(this)) }
    fn clear<'this>(this: &'this anekit::Profile) -> ((),) { exactly!(anekit::Profile::clear(this)) }
    fn new() -> (anekit::Profile,) { exactly!(anekit::Profile::new()) }
    fn traits_0<'any>(this: anekit::Profile) -> impl Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Progress {
    fn field_step(this: &anekit::Progress) -> (&usize,) { exactly!(&this.step) }
    fn field_steps(this: &anekit::Progress) -> (&usize,) { exactly!(&this.steps) }
    fn field_ms(this: &anekit::Progress) -> (&f64,) { exactly!(&this.ms) }
    fn field_tokens_per_s(this: &anekit::Progress) -> (&f64,) { exactly!(&this.tokens_per_s) }
    fn field_outcome(this: &anekit::Progress) -> (&anekit::Step,) { exactly!(&this.outcome) }
    fn traits_0<'any>(this: anekit::Progress) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Prompt {
    fn chat(a0: impl Into<Vec<anekit::Message>>) -> (anekit::Prompt,) { exactly!(anekit::Prompt::chat(a0)) }
    fn raw(a0: impl Into<String>) -> (anekit::Prompt,) { exactly!(anekit::Prompt::raw(a0)) }
    fn user(a0: impl Into<String>) -> (anekit::Prompt,) { exactly!(anekit::Prompt::user(a0)) }
    fn traits_0<'any>(this: anekit::Prompt) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Result {
    fn meaning<T, E>(this: anekit::Result<T, E>) -> (Result<T, E>,) { exactly!(this) }
    fn defaults<T>(this: anekit::Result<T>) -> (anekit::Result<T, anekit::Error>,) { exactly!(this) }
}

mod Route {
    fn variants(this: anekit::Route) {
        match this {
            anekit::Route::InMemory => {}
            anekit::Route::E5rt => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Route) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err = anekit::Error> { this }
}

mod Runtime {
    fn variants(this: anekit::Runtime) {
        match this {
            anekit::Runtime::Auto => {}
            anekit::Runtime::InMemory => {}
            anekit::Runtime::Client => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Runtime) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err = anekit::Error> { this }
}

mod Samples {
    fn arrays<'a>(a0: impl IntoIterator<Item = Vec<(&'a str, anekit::Tensor,)>>) -> (anekit::Samples,) { exactly!(anekit::Samples::arrays(a0)) }
    fn text(a0: impl Into<String>) -> (anekit::Samples,) { exactly!(anekit::Samples::text(a0)) }
    fn traits_0<'any>(this: anekit::Samples) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug { this }
}

mod Score {
    fn field_tokens(this: &anekit::Score) -> (&Vec<u32>,) { exactly!(&this.tokens) }
    fn field_logprobs(this: &anekit::Score) -> (&Vec<f32>,) { exactly!(&this.logprobs) }
    fn field_perplexity(this: &anekit::Score) -> (&f64,) { exactly!(&this.perplexity) }
    fn traits_0<'any>(this: anekit::Score) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Severity {
    fn variants(this: anekit::Severity) {
        match this {
            anekit::Severity::Error => {}
            anekit::Severity::Warning => {}
            anekit::Severity::Note => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Severity) -> impl Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Step {
    fn field_loss(this: &anekit::Step) -> (&f32,) { exactly!(&this.loss) }
    fn field_gradient_norm(this: &anekit::Step) -> (&f32,) { exactly!(&this.gradient_norm) }
    fn field_learning_rate(this: &anekit::Step) -> (&f32,) { exactly!(&this.learning_rate) }
    fn field_loss_scale(this: &anekit::Step) -> (&f32,) { exactly!(&this.loss_scale) }
    fn field_skipped(this: &anekit::Step) -> (&bool,) { exactly!(&this.skipped) }
    fn traits_0<'any>(this: anekit::Step) -> impl Clone + Copy + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod StepEstimate {
    fn field_program(this: &anekit::StepEstimate) -> (&Option<usize>,) { exactly!(&this.program) }
    fn field_ms(this: &anekit::StepEstimate) -> (&f64,) { exactly!(&this.ms) }
    fn field_millijoules(this: &anekit::StepEstimate) -> (&f64,) { exactly!(&this.millijoules) }
    fn field_bound(this: &anekit::StepEstimate) -> (&anekit::Bound,) { exactly!(&this.bound) }
    fn field_breakdown(this: &anekit::StepEstimate) -> (&anekit::Breakdown,) { exactly!(&this.breakdown) }
    fn traits_0<'any>(this: anekit::StepEstimate) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Suite {
    fn variants(this: anekit::Suite) {
        match this {
            anekit::Suite::Dispatch => {}
            anekit::Suite::Matmul => {}
            anekit::Suite::Peak => {}
            anekit::Suite::Sram => {}
            anekit::Suite::Compile => {}
            anekit::Suite::Power => {}
            anekit::Suite::CoreMl => {}
            anekit::Suite::Models => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Suite) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err = anekit::Error> { this }
}

mod Tensor {
    fn as_bytes<'this>(this: &'this anekit::Tensor) -> (&'this [u8],) { exactly!(anekit::Tensor::as_bytes(this)) }
    fn cast<'this>(this: &'this anekit::Tensor, a1: anekit::DType) -> (anekit::Tensor,) { exactly!(anekit::Tensor::cast(this, a1)) }
    fn dtype<'this>(this: &'this anekit::Tensor) -> (anekit::DType,) { exactly!(anekit::Tensor::dtype(this)) }
    fn from_bytes(a0: anekit::DType, a1: &[usize], a2: Vec<u8>) -> (anekit::Result<anekit::Tensor>,) { exactly!(anekit::Tensor::from_bytes(a0, a1, a2)) }
    fn from_f32(a0: &[usize], a1: Vec<f32>) -> (anekit::Result<anekit::Tensor>,) { exactly!(anekit::Tensor::from_f32(a0, a1)) }
    fn from_i32(a0: &[usize], a1: Vec<i32>) -> (anekit::Result<anekit::Tensor>,) { exactly!(anekit::Tensor::from_i32(a0, a1)) }
    fn shape<'this>(this: &'this anekit::Tensor) -> (&'this [usize],) { exactly!(anekit::Tensor::shape(this)) }
    fn to_f32<'this>(this: &'this anekit::Tensor) -> (Vec<f32>,) { exactly!(anekit::Tensor::to_f32(this)) }
    fn to_f64<'this>(this: &'this anekit::Tensor) -> (Vec<f64>,) { exactly!(anekit::Tensor::to_f64(this)) }
    fn traits_0<'any>(this: anekit::Operand) -> impl From<anekit::Tensor> { this }
    fn traits_1<'any>(this: anekit::Tensor) -> impl Clone + PartialEq + Send + Sync + Unpin + std::fmt::Debug { this }
}

mod TrainOptions {
    fn clip(this: anekit::TrainOptions, a1: f32) -> (anekit::TrainOptions,) { exactly!(anekit::TrainOptions::clip(this, a1)) }
    fn decay_steps(this: anekit::TrainOptions, a1: usize) -> (anekit::TrainOptions,) { exactly!(anekit::TrainOptions::decay_steps(this, a1)) }
    fn learning_rate(this: anekit::TrainOptions, a1: f32) -> (anekit::TrainOptions,) { exactly!(anekit::TrainOptions::learning_rate(this, a1)) }
    fn new() -> (anekit::TrainOptions,) { exactly!(anekit::TrainOptions::new()) }
    fn warmup(this: anekit::TrainOptions, a1: usize) -> (anekit::TrainOptions,) { exactly!(anekit::TrainOptions::warmup(this, a1)) }
    fn weight_decay(this: anekit::TrainOptions, a1: f32) -> (anekit::TrainOptions,) { exactly!(anekit::TrainOptions::weight_decay(this, a1)) }
    fn traits_0<'any>(this: anekit::TrainOptions) -> impl Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Trainer {
    fn cost<'this>(this: &'this anekit::Trainer) -> (Option<anekit::Cost>,) { exactly!(anekit::Trainer::cost(this)) }
    fn device<'this>(this: &'this anekit::Trainer) -> (anekit::Device,) { exactly!(anekit::Trainer::device(this)) }
    fn gradients<'this>(this: &'this mut anekit::Trainer, a1: &[(&str, anekit::Tensor,)]) -> (anekit::Result<Vec<(String, anekit::Tensor,)>>,) { exactly!(anekit::Trainer::gradients(this, a1)) }
    fn loss<'this>(this: &'this mut anekit::Trainer, a1: &[(&str, anekit::Tensor,)]) -> (anekit::Result<f32>,) { exactly!(anekit::Trainer::loss(this, a1)) }
    fn new(a0: &anekit::Graph, a1: anekit::Value, a2: &anekit::Options, a3: &anekit::TrainOptions) -> (anekit::Result<anekit::Trainer>,) { exactly!(anekit::Trainer::new(a0, a1, a2, a3)) }
    fn parameters<'this>(this: &'this anekit::Trainer) -> (Vec<(String, anekit::Tensor,)>,) { exactly!(anekit::Trainer::parameters(this)) }
    fn skipped_steps<'this>(this: &'this anekit::Trainer) -> (usize,) { exactly!(anekit::Trainer::skipped_steps(this)) }
    fn step<'this>(this: &'this mut anekit::Trainer, a1: &[(&str, anekit::Tensor,)]) -> (anekit::Result<anekit::Step>,) { exactly!(anekit::Trainer::step(this, a1)) }
    fn step_over<'this>(this: &'this mut anekit::Trainer, a1: &[&[(&str, anekit::Tensor,)]]) -> (anekit::Result<anekit::Step>,) { exactly!(anekit::Trainer::step_over(this, a1)) }
    fn steps<'this>(this: &'this anekit::Trainer) -> (usize,) { exactly!(anekit::Trainer::steps(this)) }
    fn traits_0<'any>(this: anekit::Trainer) -> impl Send + Unpin { this }
}

mod TrainingRun {
    fn accumulate(this: anekit::TrainingRun, a1: usize) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::accumulate(this, a1)) }
    fn batch(this: anekit::TrainingRun, a1: usize) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::batch(this, a1)) }
    fn clip(this: anekit::TrainingRun, a1: f32) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::clip(this, a1)) }
    fn data(this: anekit::TrainingRun, a1: impl Into<std::path::PathBuf>) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::data(this, a1)) }
    fn dry_run(this: anekit::TrainingRun, a1: bool) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::dry_run(this, a1)) }
    fn learning_rate(this: anekit::TrainingRun, a1: f32) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::learning_rate(this, a1)) }
    fn lora(this: anekit::TrainingRun, a1: usize) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::lora(this, a1)) }
    fn new(a0: impl Into<std::path::PathBuf>) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::new(a0)) }
    fn out(this: anekit::TrainingRun, a1: impl Into<std::path::PathBuf>) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::out(this, a1)) }
    fn overwrite(this: anekit::TrainingRun, a1: bool) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::overwrite(this, a1)) }
    fn resume(this: anekit::TrainingRun, a1: bool) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::resume(this, a1)) }
    fn save_every(this: anekit::TrainingRun, a1: usize) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::save_every(this, a1)) }
    fn seed(this: anekit::TrainingRun, a1: u64) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::seed(this, a1)) }
    fn sequence(this: anekit::TrainingRun, a1: usize) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::sequence(this, a1)) }
    fn steps(this: anekit::TrainingRun, a1: usize) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::steps(this, a1)) }
    fn tokenizer(this: anekit::TrainingRun, a1: impl Into<std::path::PathBuf>) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::tokenizer(this, a1)) }
    fn validation(this: anekit::TrainingRun, a1: f32) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::validation(this, a1)) }
    fn validation_batches(this: anekit::TrainingRun, a1: usize) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::validation_batches(this, a1)) }
    fn warmup(this: anekit::TrainingRun, a1: usize) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::warmup(this, a1)) }
    fn weight_decay(this: anekit::TrainingRun, a1: f32) -> (anekit::TrainingRun,) { exactly!(anekit::TrainingRun::weight_decay(this, a1)) }
    fn traits_0<'any>(this: anekit::TrainingRun) -> impl Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod TrainingSummary {
    fn field_steps(this: &anekit::TrainingSummary) -> (&usize,) { exactly!(&this.steps) }
    fn field_skipped_steps(this: &anekit::TrainingSummary) -> (&usize,) { exactly!(&this.skipped_steps) }
    fn field_interrupted(this: &anekit::TrainingSummary) -> (&bool,) { exactly!(&this.interrupted) }
    fn field_first_loss(this: &anekit::TrainingSummary) -> (&Option<f32>,) { exactly!(&this.first_loss) }
    fn field_last_loss(this: &anekit::TrainingSummary) -> (&Option<f32>,) { exactly!(&this.last_loss) }
    fn field_first_validation_loss(this: &anekit::TrainingSummary) -> (&Option<f32>,) { exactly!(&this.first_validation_loss) }
    fn field_validation_loss(this: &anekit::TrainingSummary) -> (&Option<f32>,) { exactly!(&this.validation_loss) }
    fn field_step_ms(this: &anekit::TrainingSummary) -> (&Option<f64>,) { exactly!(&this.step_ms) }
    fn field_tokens_per_step(this: &anekit::TrainingSummary) -> (&usize,) { exactly!(&this.tokens_per_step) }
    fn field_parameters(this: &anekit::TrainingSummary) -> (&usize,) { exactly!(&this.parameters) }
    fn field_cost(this: &anekit::TrainingSummary) -> (&Option<anekit::Cost>,) { exactly!(&this.cost) }
    fn field_device(this: &anekit::TrainingSummary) -> (&anekit::Device,) { exactly!(&this.device) }
    fn traits_0<'any>(this: anekit::TrainingSummary) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Value {
    fn traits_0<'any>(this: anekit::Operand) -> impl From<anekit::Value> { this }
    fn traits_1<'any>(this: anekit::Value) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod ValueInfo {
    fn field_name(this: &anekit::ValueInfo) -> (&String,) { exactly!(&this.name) }
    fn field_dtype(this: &anekit::ValueInfo) -> (&String,) { exactly!(&this.dtype) }
    fn field_shape(this: &anekit::ValueInfo) -> (&Option<Vec<Option<usize>>>,) { exactly!(&this.shape) }
    fn field_state(this: &anekit::ValueInfo) -> (&bool,) { exactly!(&this.state) }
    fn field_allowed_shapes(this: &anekit::ValueInfo) -> (&Option<String>,) { exactly!(&this.allowed_shapes) }
    fn field_default_shape(this: &anekit::ValueInfo) -> (&Option<Vec<usize>>,) { exactly!(&this.default_shape) }
    fn field_image(this: &anekit::ValueInfo) -> (&Option<&'static str>,) { exactly!(&this.image) }
    fn traits_0<'any>(this: anekit::ValueInfo) -> impl Clone + Default + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod Verification {
    fn field_device(this: &anekit::Verification) -> (&anekit::Device,) { exactly!(&this.device) }
    fn field_chip(this: &anekit::Verification) -> (&anekit::Chip,) { exactly!(&this.chip) }
    fn field_tolerance(this: &anekit::Verification) -> (&f64,) { exactly!(&this.tolerance) }
    fn field_dispatches(this: &anekit::Verification) -> (&usize,) { exactly!(&this.dispatches) }
    fn field_first_divergence(this: &anekit::Verification) -> (&Option<anekit::Divergence>,) { exactly!(&this.first_divergence) }
    fn field_outputs(this: &anekit::Verification) -> (&Vec<anekit::LayerAccuracy>,) { exactly!(&this.outputs) }
    fn field_layers(this: &anekit::Verification) -> (&Vec<anekit::LayerAccuracy>,) { exactly!(&this.layers) }
    fn ok<'this>(this: &'this anekit::Verification) -> (bool,) { exactly!(anekit::Verification::ok(this)) }
    fn to_html<'this>(this: &'this anekit::Verification) -> (String,) { exactly!(anekit::Verification::to_html(this)) }
    fn to_json<'this>(this: &'this anekit::Verification) -> (String,) { exactly!(anekit::Verification::to_json(this)) }
    fn traits_0<'any>(this: anekit::Verification) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod VerifyOptions {
    fn input(this: anekit::VerifyOptions, a1: impl Into<String>, a2: anekit::Tensor) -> (anekit::VerifyOptions,) { exactly!(anekit::VerifyOptions::input(this, a1, a2)) }
    fn new() -> (anekit::VerifyOptions,) { exactly!(anekit::VerifyOptions::new()) }
    fn seed(this: anekit::VerifyOptions, a1: u64) -> (anekit::VerifyOptions,) { exactly!(anekit::VerifyOptions::seed(this, a1)) }
    fn text(this: anekit::VerifyOptions, a1: impl Into<String>) -> (anekit::VerifyOptions,) { exactly!(anekit::VerifyOptions::text(this, a1)) }
    fn tolerance(this: anekit::VerifyOptions, a1: f64) -> (anekit::VerifyOptions,) { exactly!(anekit::VerifyOptions::tolerance(this, a1)) }
    fn traits_0<'any>(this: anekit::VerifyOptions) -> impl Clone + Default + Send + Sync + Unpin + std::fmt::Debug { this }
}

mod Weights {
    fn variants(this: anekit::Weights) {
        match this {
            anekit::Weights::Stored => {}
            anekit::Weights::Fp16 => {}
            anekit::Weights::Int8 => {}
            anekit::Weights::Int4 => {}
            _ => {}
        }
    }
    fn traits_0<'any>(this: anekit::Weights) -> impl Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err = anekit::Error> { this }
}

mod bench {
    fn bench(a0: &anekit::Options, a1: &anekit::BenchOptions) -> (anekit::Result<anekit::Benchmark>,) { exactly!(anekit::bench(a0, a1)) }
}

mod check {
    fn check(a0: impl AsRef<std::path::Path>, a1: &[anekit::Chip], a2: &anekit::Options) -> (anekit::Result<anekit::Check>,) { exactly!(anekit::check(a0, a1, a2)) }
}

mod check_graph {
    fn check_graph(a0: &anekit::Graph, a1: &[anekit::Chip], a2: &anekit::Options) -> (anekit::Result<anekit::Check>,) { exactly!(anekit::check_graph(a0, a1, a2)) }
}

mod compile {
    fn compile(a0: impl AsRef<std::path::Path>, a1: impl AsRef<std::path::Path>, a2: &anekit::Options) -> (anekit::Result<anekit::PlanSummary>,) { exactly!(anekit::compile(a0, a1, a2)) }
}

mod compile_calibrated {
    fn compile_calibrated(a0: impl AsRef<std::path::Path>, a1: impl AsRef<std::path::Path>, a2: &anekit::Samples, a3: &anekit::Options) -> (anekit::Result<anekit::PlanSummary>,) { exactly!(anekit::compile_calibrated(a0, a1, a2, a3)) }
}

mod doctor_Check {
    fn field_name(this: &anekit::doctor::Check) -> (&String,) { exactly!(&this.name) }
    fn field_status(this: &anekit::doctor::Check) -> (&anekit::doctor::Status,) { exactly!(&this.status) }
    fn field_detail(this: &anekit::doctor::Check) -> (&String,) { exactly!(&this.detail) }
    fn new(a0: &str, a1: anekit::doctor::Status, a2: &str) -> (anekit::doctor::Check,) { exactly!(anekit::doctor::Check::new(a0, a1, a2)) }
    fn traits_0<'any, 'de>(this: anekit::doctor::Check) -> impl serde::Deserialize<'de> { this }
    fn traits_1<'any>(this: anekit::doctor::Check) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod doctor_Class {
    fn field_name(this: &anekit::doctor::Class) -> (&String,) { exactly!(&this.name) }
    fn field_methods(this: &anekit::doctor::Class) -> (&Vec<String>,) { exactly!(&this.methods) }
    fn traits_0<'any>(this: anekit::doctor::Class) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod doctor_Status {
    fn variants(this: anekit::doctor::Status) {
        match this {
            anekit::doctor::Status::Passed => {}
            anekit::doctor::Status::Failed => {}
            anekit::doctor::Status::Noted => {}
            anekit::doctor::Status::Skipped => {}
            anekit::doctor::Status::Crashed => {}
            _ => {}
        }
    }
    fn traits_0<'any, 'de>(this: anekit::doctor::Status) -> impl serde::Deserialize<'de> { this }
    fn traits_1<'any>(this: anekit::doctor::Status) -> impl Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod doctor_Survey {
    fn field_ane_available(this: &anekit::doctor::Survey) -> (&bool,) { exactly!(&this.ane_available) }
    fn field_reason(this: &anekit::doctor::Survey) -> (&Option<String>,) { exactly!(&this.reason) }
    fn field_can_experiment(this: &anekit::doctor::Survey) -> (&bool,) { exactly!(&this.can_experiment) }
    fn field_machine(this: &anekit::doctor::Survey) -> (&anekit::engine::Machine,) { exactly!(&this.machine) }
    fn field_checks(this: &anekit::doctor::Survey) -> (&Vec<anekit::doctor::Check>,) { exactly!(&this.checks) }
    fn traits_0<'any>(this: anekit::doctor::Survey) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod doctor_classes {
    fn classes() -> (anekit::Result<Vec<anekit::doctor::Class>>,) { exactly!(anekit::doctor::classes()) }
}

mod doctor_experiment {
    fn experiment(a0: &str, a1: &anekit::Options) -> (anekit::Result<anekit::doctor::Check>,) { exactly!(anekit::doctor::experiment(a0, a1)) }
}

mod doctor_experiments {
    fn experiments() -> (impl Iterator<Item = &'static str>,) { exactly!(anekit::doctor::experiments()) }
}

mod doctor_survey {
    fn survey(a0: &anekit::Options) -> (anekit::Result<anekit::doctor::Survey>,) { exactly!(anekit::doctor::survey(a0)) }
}

mod engine_Engine {
    fn device<'this>(this: &'this anekit::engine::Engine) -> (anekit::Device,) { exactly!(anekit::engine::Engine::device(this)) }
    fn load<'this>(this: &'this anekit::engine::Engine, a1: &str, a2: &[u8]) -> (anekit::Result<anekit::engine::Program>,) { exactly!(anekit::engine::Engine::load(this, a1, a2)) }
    fn load_file<'this>(this: &'this anekit::engine::Engine, a1: impl AsRef<std::path::Path>) -> (anekit::Result<anekit::engine::Program>,) { exactly!(anekit::engine::Engine::load_file(this, a1)) }
    fn open(a0: &anekit::Options) -> (anekit::Result<anekit::engine::Engine>,) { exactly!(anekit::engine::Engine::open(a0)) }
    fn traits_0<'any>(this: anekit::engine::Engine) -> impl Clone + Send + Sync + Unpin { this }
}

mod engine_Limits {
    fn apply(this: anekit::engine::Limits) -> (anekit::Result<()>,) { exactly!(anekit::engine::Limits::apply(this)) }
    fn backoff(this: anekit::engine::Limits, a1: std::time::Duration) -> (anekit::engine::Limits,) { exactly!(anekit::engine::Limits::backoff(this, a1)) }
    fn compiles(this: anekit::engine::Limits, a1: usize) -> (anekit::engine::Limits,) { exactly!(anekit::engine::Limits::compiles(this, a1)) }
    fn current() -> (anekit::Result<anekit::engine::Limits>,) { exactly!(anekit::engine::Limits::current()) }
    fn loaded(this: anekit::engine::Limits, a1: usize) -> (anekit::engine::Limits,) { exactly!(anekit::engine::Limits::loaded(this, a1)) }
    fn timeout(this: anekit::engine::Limits, a1: std::time::Duration) -> (anekit::engine::Limits,) { exactly!(anekit::engine::Limits::timeout(this, a1)) }
    fn traits_0<'any>(this: anekit::engine::Limits) -> impl Clone + Copy + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod engine_Machine {
    fn field_chip(this: &anekit::engine::Machine) -> (&Option<String>,) { exactly!(&this.chip) }
    fn field_os_version(this: &anekit::engine::Machine) -> (&Option<String>,) { exactly!(&this.os_version) }
    fn field_os_build(this: &anekit::engine::Machine) -> (&Option<String>,) { exactly!(&this.os_build) }
    fn field_architecture(this: &anekit::engine::Machine) -> (&Option<String>,) { exactly!(&this.architecture) }
    fn field_cores(this: &anekit::engine::Machine) -> (&Option<u32>,) { exactly!(&this.cores) }
    fn field_engines(this: &anekit::engine::Machine) -> (&Option<u32>,) { exactly!(&this.engines) }
    fn field_virtual_machine(this: &anekit::engine::Machine) -> (&Option<bool>,) { exactly!(&this.virtual_machine) }
    fn current() -> (anekit::engine::Machine,) { exactly!(anekit::engine::Machine::current()) }
    fn traits_0<'any>(this: anekit::engine::Machine) -> impl Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod engine_Pending {
    fn is_done<'this>(this: &'this anekit::engine::Pending) -> (bool,) { exactly!(anekit::engine::Pending::is_done(this)) }
    fn wait(this: anekit::engine::Pending) -> (anekit::Result<anekit::engine::Request>,) { exactly!(anekit::engine::Pending::wait(this)) }
    fn traits_0<'any>(this: anekit::engine::Pending) -> impl Send + Sync + Unpin + std::future::Future<Output = Result<anekit::engine::Request, anekit::Error>> + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod engine_Port {
    fn dtype<'this>(this: &'this anekit::engine::Port) -> (anekit::DType,) { exactly!(anekit::engine::Port::dtype(this)) }
    fn name<'this>(this: &'this anekit::engine::Port) -> (&'this str,) { exactly!(anekit::engine::Port::name(this)) }
    fn rows<'this>(this: &'this anekit::engine::Port) -> (impl std::iter::ExactSizeIterator<Item = std::ops::Range<usize>> + 'this,) { exactly!(anekit::engine::Port::rows(this)) }
    fn shape<'this>(this: &'this anekit::engine::Port) -> (&'this [usize],) { exactly!(anekit::engine::Port::shape(this)) }
    fn traits_0<'any>(this: anekit::engine::Port) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod engine_PowerMeter {
    fn read<'this>(this: &'this mut anekit::engine::PowerMeter) -> (anekit::Result<anekit::engine::PowerReading>,) { exactly!(anekit::engine::PowerMeter::read(this)) }
    fn start() -> (anekit::Result<anekit::engine::PowerMeter>,) { exactly!(anekit::engine::PowerMeter::start()) }
    fn traits_0<'any>(this: anekit::engine::PowerMeter) -> impl Send + Sync + Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod engine_PowerReading {
    fn field_duration(this: &anekit::engine::PowerReading) -> (&std::time::Duration,) { exactly!(&this.duration) }
    fn field_joules(this: &anekit::engine::PowerReading) -> (&Option<f64>,) { exactly!(&this.joules) }
    fn field_residency(this: &anekit::engine::PowerReading) -> (&Vec<anekit::engine::Residency>,) { exactly!(&this.residency) }
    fn watts<'this>(this: &'this anekit::engine::PowerReading) -> (Option<f64>,) { exactly!(anekit::engine::PowerReading::watts(this)) }
    fn traits_0<'any>(this: anekit::engine::PowerReading) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod engine_Program {
    fn function<'this>(this: &'this anekit::engine::Program, a1: &str) -> (anekit::Result<anekit::engine::Program>,) { exactly!(anekit::engine::Program::function(this, a1)) }
    fn functions<'this>(this: &'this anekit::engine::Program) -> (Vec<&'this str>,) { exactly!(anekit::engine::Program::functions(this)) }
    fn inputs<'this>(this: &'this anekit::engine::Program) -> (&'this [anekit::engine::Port],) { exactly!(anekit::engine::Program::inputs(this)) }
    fn outputs<'this>(this: &'this anekit::engine::Program) -> (&'this [anekit::engine::Port],) { exactly!(anekit::engine::Program::outputs(this)) }
    fn queue_depth<'this>(this: &'this anekit::engine::Program) -> (usize,) { exactly!(anekit::engine::Program::queue_depth(this)) }
    fn request<'this>(this: &'this anekit::engine::Program) -> (anekit::Result<anekit::engine::Request>,) { exactly!(anekit::engine::Program::request(this)) }
    fn traits_0<'any>(this: anekit::engine::Program) -> impl Clone + Send + Sync + Unpin { this }
}

mod engine_Request {
    fn get<'this>(this: &'this anekit::engine::Request, a1: &str) -> (anekit::Result<anekit::Tensor>,) { exactly!(anekit::engine::Request::get(this, a1)) }
    fn hardware_time<'this>(this: &'this anekit::engine::Request) -> (Option<std::time::Duration>,) { exactly!(anekit::engine::Request::hardware_time(this)) }
    fn read<'this, R>(this: &'this anekit::engine::Request, a1: &str, a2: impl FnOnce(&[u8], &anekit::engine::Port) -> R) -> (anekit::Result<R>,) { exactly!(anekit::engine::Request::read::<R>(this, a1, a2)) }
    fn run<'this>(this: &'this mut anekit::engine::Request) -> (anekit::Result<()>,) { exactly!(anekit::engine::Request::run(this)) }
    fn run_async(this: anekit::engine::Request) -> impl Future<Output = anekit::Result<anekit::engine::Request>> + Send { anekit::engine::Request::run_async(this) }
    fn sequence(a0: &[(&anekit::engine::Program, &[(&str, &str,)],)]) -> (anekit::Result<anekit::engine::Request>,) { exactly!(anekit::engine::Request::sequence(a0)) }
    fn set<'this>(this: &'this mut anekit::engine::Request, a1: &str, a2: &anekit::Tensor) -> (anekit::Result<()>,) { exactly!(anekit::engine::Request::set(this, a1, a2)) }
    fn submit(this: anekit::engine::Request) -> (anekit::engine::Pending,) { exactly!(anekit::engine::Request::submit(this)) }
    fn write<'this, R>(this: &'this mut anekit::engine::Request, a1: &str, a2: impl FnOnce(&mut [u8], &anekit::engine::Port) -> R) -> (anekit::Result<R>,) { exactly!(anekit::engine::Request::write::<R>(this, a1, a2)) }
    fn traits_0<'any>(this: anekit::engine::Request) -> impl Send + Sync + Unpin { this }
}

mod engine_Residency {
    fn field_channel(this: &anekit::engine::Residency) -> (&String,) { exactly!(&this.channel) }
    fn field_states(this: &anekit::engine::Residency) -> (&Vec<(String, f64,)>,) { exactly!(&this.states) }
    fn traits_0<'any>(this: anekit::engine::Residency) -> impl Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod engine_Usage {
    fn field_loaded(this: &anekit::engine::Usage) -> (&usize,) { exactly!(&this.loaded) }
    fn field_compiles(this: &anekit::engine::Usage) -> (&usize,) { exactly!(&this.compiles) }
    fn field_evictions(this: &anekit::engine::Usage) -> (&usize,) { exactly!(&this.evictions) }
    fn current() -> (anekit::engine::Usage,) { exactly!(anekit::engine::Usage::current()) }
    fn traits_0<'any>(this: anekit::engine::Usage) -> impl Clone + Copy + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe { this }
}

mod estimate {
    fn estimate(a0: impl AsRef<std::path::Path>, a1: &anekit::Options, a2: &anekit::EstimateOptions) -> (anekit::Result<anekit::Estimate>,) { exactly!(anekit::estimate(a0, a1, a2)) }
}

mod estimate_graph {
    fn estimate_graph(a0: &anekit::Graph, a1: &anekit::Options, a2: &anekit::EstimateOptions) -> (anekit::Result<anekit::Estimate>,) { exactly!(anekit::estimate_graph(a0, a1, a2)) }
}

mod estimate_training {
    fn estimate_training(a0: &anekit::TrainingRun, a1: &anekit::Options, a2: &anekit::EstimateOptions) -> (anekit::Result<anekit::Estimate>,) { exactly!(anekit::estimate_training(a0, a1, a2)) }
}

mod inspect {
    fn inspect(a0: impl AsRef<std::path::Path>) -> (anekit::Result<anekit::Inspection>,) { exactly!(anekit::inspect(a0)) }
}

mod mil_text {
    fn mil_text(a0: impl AsRef<std::path::Path>) -> (anekit::Result<String>,) { exactly!(anekit::mil_text(a0)) }
}

mod read_text {
    fn read_text(a0: impl AsRef<std::path::Path>) -> (anekit::Result<String>,) { exactly!(anekit::read_text(a0)) }
}

mod train_language_model {
    fn train_language_model(a0: &anekit::TrainingRun, a1: &anekit::Options, a2: impl FnMut(&anekit::Progress) -> std::ops::ControlFlow<()>) -> (anekit::Result<anekit::TrainingSummary>,) { exactly!(anekit::train_language_model(a0, a1, a2)) }
}

mod verify {
    fn verify(a0: impl AsRef<std::path::Path>, a1: &anekit::Options, a2: &anekit::VerifyOptions) -> (anekit::Result<anekit::Verification>,) { exactly!(anekit::verify(a0, a1, a2)) }
}

mod verify_graph {
    fn verify_graph(a0: &anekit::Graph, a1: &anekit::Options, a2: &anekit::VerifyOptions) -> (anekit::Result<anekit::Verification>,) { exactly!(anekit::verify_graph(a0, a1, a2)) }
}
