//! Programs for the engine interface, shared with the tests on the stand-in.

use std::sync::Arc;
use std::task::{Context, Poll, Wake, Waker};

use anekit::Tensor;
use anekit::engine::{Program, Request};

/// Two functions that share a weight, with unsorted ports of unequal sizes and widths of 1, 31 and 33.
pub const TWO_FUNCTIONS: &str = r#"program(1.3) {
    func other<ios18>(tensor<fp16, [1, 2, 1, 31]> x) {
        tensor<fp16, [1, 2, 1, 1]> w = const()[val = tensor<fp16, [1, 2, 1, 1]>(BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64)))];
        tensor<fp16, [1, 2, 1, 31]> y = add(x = x, y = w);
    } -> (y);
    func main<ios18>(tensor<fp16, [1, 2, 1, 33]> wide, tensor<fp16, [1, 300, 1, 1]> tall, tensor<fp16, [1, 2, 3, 31]> added) {
        tensor<fp16, [1, 2, 1, 1]> w = const()[val = tensor<fp16, [1, 2, 1, 1]>(BLOBFILE(path = string("@model_path/weights/weight.bin"), offset = uint64(64)))];
        tensor<fp16, [1, 2, 1, 33]> scaled = mul(x = wide, y = w);
        tensor<fp16, [1, 300, 1, 1]> square = mul(x = tall, y = tall);
        tensor<fp16, [1, 2, 3, 31]> double = add(x = added, y = added);
    } -> (square, scaled, double);
}"#;

/// The weight 2, -3.
pub fn weights() -> Vec<u8> {
    let mut file = anekit_mil::blob::BlobWriter::default();
    file.push(&anekit_mil::Tensor::new([2], vec![2f32, -3.0]).cast(anekit_mil::DType::Fp16));
    file.finish().to_vec()
}

/// Each output by name, for inputs that count 0 to 9 over and over.
pub fn results(program: &Program) -> std::collections::BTreeMap<String, Vec<f32>> {
    let mut request = program.request().unwrap();
    for port in program.inputs() {
        let numbers = (0..port.shape().iter().product()).map(|at: usize| (at % 10) as f32).collect();
        request.set(port.name(), &Tensor::from_f32(port.shape(), numbers).unwrap()).unwrap();
    }
    let request = request.submit().wait().unwrap();
    program
        .outputs()
        .iter()
        .map(|port| (port.name().into(), request.get(port.name()).unwrap().to_f32()))
        .collect()
}

/// `y = x + addend`.
pub fn adder(addend: usize) -> String {
    let ty = "tensor<fp16, [1, 1, 1, 2]>";
    format!(
        "program(1.3) {{ func main<ios18>({ty} x) {{ {ty} y = add(x = x, y = fp16({addend})); }} -> (y); }}"
    )
}

pub fn filled(adder: &Program, x: usize) -> Request {
    let mut request = adder.request().unwrap();
    request.set("x", &Tensor::from_f32(&[1, 1, 1, 2], vec![x as f32; 2]).unwrap()).unwrap();
    request
}

#[track_caller]
pub fn assert_sum(request: &Request, sum: usize) {
    assert_eq!(request.get("y").unwrap().to_f32(), [sum as f32; 2]);
}

/// Eight threads run an adder of 1 in all three ways.
pub fn share_between_threads(adder: &Program) {
    let work = |thread: usize| {
        for x in 30 * thread..30 * (thread + 1) {
            let mut request = filled(adder, x);
            let request = match x % 3 {
                0 => request.run().and(Ok(request)),
                1 => request.submit().wait(),
                _ => block_on(request.run_async()),
            };
            assert_sum(&request.unwrap(), x + 1);
        }
    };
    std::thread::scope(|scope| (0..8).for_each(|thread| drop(scope.spawn(move || work(thread)))));
}

pub fn waker(wake: impl Fn() + Send + Sync + 'static) -> Waker {
    struct Call<F>(F);
    impl<F: Fn()> Wake for Call<F> {
        fn wake(self: Arc<Self>) {
            self.0();
        }
    }
    Arc::new(Call(wake)).into()
}

pub fn block_on<F: Future>(future: F) -> F::Output {
    let (mut future, thread) = (std::pin::pin!(future), std::thread::current());
    let waker = waker(move || thread.unpark());
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(output) => return output,
            Poll::Pending => std::thread::park(),
        }
    }
}

/// One step of attention, as a release wrote it. A query of zeros weighs alike all that it sees.
pub const CACHED_ATTENTION: &str = r#"program(1.3) [] {
    func main<ios18>(tensor<fp32, [1, 1, 64]> x, tensor<fp32, [1, 1, 64]> query, tensor<int32, [1, 1]> positions, state<tensor<fp32, [1, 32, 64]>> keys, state<tensor<fp32, [1, 32, 64]>> values) {
        tensor<fp32, [1, 1, 64]> y = attention(heads = int32(2), key = x, key_cache = keys, positions = positions, query = query, value = x, value_cache = values);
    } -> (y);
}"#;

/// Checks a model of [`CACHED_ATTENTION`], whose output is the mean of the values up to its position.
pub fn assert_reset_clears_caches(model: &mut anekit::Model) {
    let mean = |model: &mut anekit::Model, position: i32, value: f32| {
        let filled = |number| Tensor::from_f32(&[1, 1, 64], vec![number; 64]).unwrap();
        let positions = Tensor::from_i32(&[1, 1], vec![position]).unwrap();
        let inputs = [("x", filled(value)), ("query", filled(0.0)), ("positions", positions)];
        (model.run(&inputs).unwrap()["y"].to_f32()[0] * 10.0).round() / 10.0
    };
    assert_eq!([mean(model, 0, 6.0), mean(model, 1, 2.0)], [6.0, 4.0]);
    model.reset();
    assert_eq!(mean(model, 1, 2.0), 1.0, "on {}", model.device());
    let on_engine = model.plan().is_some_and(|plan| plan.entries[0].engine_mac_fraction == 1.0);
    assert_eq!(on_engine, model.device() != anekit::Device::Cpu);
}
