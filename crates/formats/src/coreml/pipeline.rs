//! Joins a pipeline's programs into one function. A stage reads the pipeline's inputs and the outputs of
//! earlier stages, by name.

use std::collections::{HashMap, HashSet};

use anekit_mil::{
    Block, Context, Dialect, Function, Literal, Op, OpKind, Program, Result, Type, ValueId, bail, ensure,
    invalid,
};

use super::schema::ModelDescription;
use super::{Stage, description};

pub(super) fn join(stages: Vec<Stage>, interface: ModelDescription) -> Result<Stage> {
    let mut program = Program { dialect: Dialect::V1_0, attributes: Vec::new(), functions: Vec::new() };
    let mut joiner = Joiner {
        whole: Function { opset: String::new(), ..Function::new("main") },
        features: HashMap::new(),
    };
    let count = stages.iter().map(|stage| stage.count).sum();
    ensure!(count > 0, "the pipeline has no stages");
    for (index, Stage { program: mut part, .. }) in stages.into_iter().enumerate() {
        ensure!(part.functions.len() == 1, "stage {index} has {} functions, not one", part.functions.len());
        joiner.append(part.functions.remove(0)).at(|| format!("stage {index}"))?;
        program.attributes = part.attributes;
        if part.dialect == Dialect::V1_3 {
            program.dialect = Dialect::V1_3;
        }
    }
    let Joiner { mut whole, features } = joiner;
    let output = |name: &String| {
        features.get(name).copied().ok_or_else(|| invalid!("no stage gives the output {name:?}"))
    };
    whole.body.outputs =
        interface.outputs.iter().map(|feature| output(&feature.name)).collect::<Result<_>>()?;
    make_names_unique(&mut whole);
    description::note_flexible_shapes(&mut whole, &interface.inputs)?;
    program.functions.push(whole);
    Ok(Stage { program, interface, count })
}

struct Joiner {
    whole: Function,
    /// The latest value of each name that a stage can read.
    features: HashMap<String, ValueId>,
}

impl Joiner {
    fn append(&mut self, mut stage: Function) -> Result<()> {
        let mut places = vec![None; stage.values.len()];
        for &input in &stage.body.inputs {
            places[input.0] = Some(self.supply(&stage[input].name, &stage[input].ty)?);
        }
        let place = |(place, value): (Option<ValueId>, anekit_mil::Value)| {
            place.unwrap_or_else(|| self.whole.add_value(value.name, value.ty, value.constant))
        };
        let places: Vec<_> = places.into_iter().zip(stage.values).map(place).collect();
        renumber(&mut stage.body, &places);
        self.features
            .extend(stage.body.outputs.iter().map(|&output| (self.whole[output].name.clone(), output)));
        self.whole.body.ops.extend(stage.body.ops);
        self.whole.opset = stage.opset.max(std::mem::take(&mut self.whole.opset));
        Ok(())
    }

    /// The value for a stage's input, converted to the element type that the stage wants, as Core ML does.
    fn supply(&mut self, name: &str, wanted: &Type) -> Result<ValueId> {
        let Some(&known) = self.features.get(name) else {
            let input = self.whole.add_value(name.into(), wanted.clone(), None);
            self.whole.body.inputs.push(input);
            self.features.insert(name.into(), input);
            return Ok(input);
        };
        let given = &self.whole[known].ty;
        let agree = |(given, wanted): (&Option<usize>, &Option<usize>)| {
            given.zip(*wanted).is_none_or(|(given, wanted)| given == wanted)
        };
        match (given.dims(), wanted.dims()) {
            _ if given == wanted => Ok(known),
            (Some((from, dims)), Some((to, needed)))
                if dims.len() == needed.len() && dims.iter().zip(&needed).all(agree) =>
            {
                if from == to {
                    return Ok(known);
                }
                let literal = Literal::Text(to.name().into());
                let dtype = self.whole.add_value(String::new(), literal.ty(), Some(literal));
                let cast = self.whole.add_value(name.into(), Type::from_dims(to, dims), None);
                let args = vec![("dtype".into(), vec![dtype]), ("x".into(), vec![known])];
                self.whole.body.ops.push(Op::new(OpKind::Cast, args, vec![cast], Default::default()));
                Ok(cast)
            }
            _ => bail!("it takes `{name}` as {wanted}, but gets {given}"),
        }
    }
}

fn renumber(block: &mut Block, places: &[ValueId]) {
    for value in block.inputs.iter_mut().chain(&mut block.outputs) {
        *value = places[value.0];
    }
    for op in &mut block.ops {
        op.args
            .iter_mut()
            .flat_map(|(_, values)| values)
            .chain(&mut op.results)
            .for_each(|value| *value = places[value.0]);
        for inner in op.blocks.iter_mut() {
            renumber(inner, places);
        }
    }
}

/// Inputs and then outputs keep their names. Any other value gives way.
fn make_names_unique(function: &mut Function) {
    let ports = function.body.inputs.iter().chain(&function.body.outputs).map(|port| port.0);
    let order: Vec<_> = ports.chain(0..function.values.len()).collect();
    let mut names = HashSet::new();
    let mut settled = HashSet::new();
    for index in order.into_iter().filter(|&index| settled.insert(index)) {
        let name = &mut function.values[index].name;
        while !name.is_empty() && !names.insert(name.clone()) {
            *name += &format!("_{index}");
        }
    }
}
