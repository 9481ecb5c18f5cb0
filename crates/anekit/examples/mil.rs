//! Runs hand-written MIL on the simulator, as written and after lowering.
//!
//! The sum, 40,000, fits fp16, but the engine's accumulator stops at 32,768. Lowering scales round that.

use anekit::{Device, Model, Options, Tensor};

const PROGRAM: &str = r#"
program(1.3)
{
    func main<ios18>(tensor<fp16, [1, 1, 1, 4]> x) {
        tensor<fp16, [4, 1]> ones = const()[val = tensor<fp16, [4, 1]>([[1], [1], [1], [1]])];
        tensor<fp16, [1, 1, 1, 1]> sum = matmul(x = x, y = ones);
    } -> (sum);
}
"#;

fn main() -> anekit::Result<()> {
    let x = Tensor::from_f32(&[1, 1, 1, 4], vec![10_000.0; 4])?;
    for (label, as_is) in [("as written", true), ("lowered", false)] {
        let mut model = Model::from_mil(PROGRAM, &Options::new().device(Device::Sim).as_is(as_is))?;
        println!("{label}: {}", model.run(&[("x", x.clone())])?["sum"].to_f32()[0]);
    }
    Ok(())
}
