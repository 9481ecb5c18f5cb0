use anekit_compiler::Plan;
use anekit_mil::device::{Engine, Surface};
use anekit_mil::{Result, Tensor};
use anekit_sim::Simulator;

/// Runs a plan of one program with one input, and gives the first `count` numbers of its output.
pub fn run(simulator: &Simulator, plan: &Plan, inputs: &[f32], count: usize) -> Result<Vec<f32>> {
    let (program, ports) = simulator.load(&plan.programs[0])?;
    let [input, output] = [&ports.inputs[0], &ports.outputs[0]].map(|port| port.layout);
    let given = [simulator.surface(input.bytes())?];
    let returned = [simulator.surface(output.bytes())?];
    given[0].write(|bytes| input.write(&Tensor::new([inputs.len()], inputs.to_vec()), bytes))?;
    simulator.evaluate(&mut simulator.bind(&program, &given, &returned)?)?;
    returned[0].read(|bytes| output.read(bytes, count).to_f32().into_owned())
}
