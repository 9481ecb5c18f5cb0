//! ONNX models, translated to MIL.
//!
//! A model is translated afresh for each set of input shapes. With every shape known, its shape arithmetic
//! folds away as it is met, branches are chosen and loops unrolled, and what remains is a plain graph. Where a size depends
//! on data, the graph is first split into stages, and each of those is translated so.

mod division;
mod emitter;
mod flow;
mod fusion;
mod node;
mod ops;
mod order;
mod part;
mod ports;
pub mod schema;
mod split;
mod tensors;
#[cfg(test)]
mod tests;
mod training;
mod trial;
mod value;
mod walk;
mod weights;

use std::collections::{BTreeMap, BTreeSet, HashSet};
use std::path::{Path, PathBuf};

use anekit_mil::{Bytes, Context, Function, Result, Setting, TensorType, bail, ensure, invalid};
use prost::Message;

pub use ops::{full_name, is_supported, support_table};
pub use part::{Part, Translation, draw};
pub use ports::{Dim, Port};
pub use split::Split;
pub use tensors::{element_code, element_type};
pub use training::{Noise, Trainable};
pub use trial::{Trial, has_product, is_for_host, try_node};

use crate::files;
use ports::Names;
use tensors::Store;

/// The newest version of the standard ops whose meanings we know.
const NEWEST_OPSET: i64 = 29;
const MOST_FAULTS_SHOWN: usize = 12;
/// Its ops keep channels in blocks as wide as the registers of the processor that saved the file.
const BLOCKED_LAYOUT_DOMAIN: &str = "com.microsoft.nchwc";

pub fn recognises(path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("onnx")) && !path.is_dir()
}

/// A parsed file, whether or not we can run it.
pub struct File {
    model: schema::Model,
    graph: schema::Graph,
    store: Store,
    content: Bytes,
    folder: Option<PathBuf>,
    /// Whether any node draws random numbers.
    draws: bool,
}

/// What a file says of itself.
#[derive(Clone, Debug)]
pub struct Description {
    pub producer: String,
    pub ir_version: i64,
    /// Each domain with its version.
    pub opsets: Vec<(String, i64)>,
    /// Each name with its port, or with why it is none that we support.
    pub inputs: Vec<(String, Result<Port>)>,
    pub outputs: Vec<(String, Result<Port>)>,
    /// How often each op occurs, in branches, loops and functions too.
    pub ops: BTreeMap<String, usize>,
    /// The ops and attributes that we do not support.
    pub unsupported: Vec<String>,
    /// The initializers' elements and bytes.
    pub parameters: usize,
    pub weight_bytes: usize,
}

struct Mapped(Bytes);

impl AsRef<[u8]> for Mapped {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl File {
    pub fn open(path: &Path) -> Result<Self> {
        Self::parse(files::map(path)?, Some(files::folder_of(path).into())).at(|| path.display())
    }

    /// A file's content. Without a folder it can have no external data.
    pub fn parse(content: Bytes, folder: Option<PathBuf>) -> Result<Self> {
        ensure!(!content.is_empty(), "the file is empty; export or download it again");
        let damaged = |why: &str| {
            invalid!("the file is truncated, damaged or not ONNX ({why}); export or download it again")
        };
        let mut model = schema::Model::decode(prost::bytes::Bytes::from_owner(Mapped(content.clone())))
            .map_err(|error| {
                // The cause comes last, after the path of fields that led to it.
                damaged(error.to_string().rsplit(": ").next().unwrap_or_default())
            })?;
        let graph = model.graph.take().ok_or_else(|| damaged("it has no graph"))?;
        Ok(Self::new(model, graph, content, folder))
    }

    /// A graph that another program has read, with all its tensors in it.
    pub fn of_graph(graph: schema::Graph, opsets: &[schema::Opset]) -> Self {
        let model = schema::Model { opset_import: opsets.into(), ..Default::default() };
        Self::new(model, graph, Bytes::new([]), None)
    }

    fn new(model: schema::Model, graph: schema::Graph, content: Bytes, folder: Option<PathBuf>) -> Self {
        let mut file =
            Self { model, graph, store: Store::new(folder.clone()), content, folder, draws: false };
        let mut draws = false;
        file.for_each_node(|node| draws |= ops::is_random(node));
        file.draws = draws;
        file.note_external_data();
        file
    }

    /// A data file is only read once a tensor in it is needed, but it is an input even if none ever is.
    fn note_external_data(&self) {
        let mut locations = BTreeSet::new();
        let mut add = |tensor: &schema::Tensor| locations.extend(tensors::location(tensor).map(String::from));
        self.graph.initializer.iter().for_each(&mut add);
        self.for_each_node(|node| {
            for attribute in &node.attribute {
                for tensor in attribute.t.iter() {
                    add(tensor);
                }
                attribute.g.iter().flat_map(|graph| &graph.initializer).for_each(&mut add);
            }
        });
        for location in locations.iter() {
            self.store.note_input(location);
        }
    }

    pub fn describe(&self) -> Description {
        let mut ops = BTreeMap::new();
        self.for_each_node(|node| *ops.entry(ops::full_name(node)).or_default() += 1);
        let (inputs, outputs, _) = self.ports();
        let types: Vec<_> = self.graph.initializer.iter().flat_map(tensors::stored_type).collect();
        let domain = |name: &str| if name.is_empty() { "ai.onnx".into() } else { name.to_string() };
        Description {
            producer: format!("{} {}", self.model.producer_name, self.model.producer_version).trim().into(),
            ir_version: self.model.ir_version,
            opsets: self
                .model
                .opset_import
                .iter()
                .map(|opset| (domain(&opset.domain), opset.version))
                .collect(),
            inputs,
            outputs,
            ops,
            unsupported: self.unsupported(),
            parameters: types.iter().map(TensorType::count).sum(),
            weight_bytes: types.iter().map(|ty| ty.dtype.bytes(ty.count())).sum(),
        }
    }

    fn for_each_node(&self, mut visit: impl FnMut(&schema::Node)) {
        let functions = self.model.functions.iter().flat_map(|function| &function.node);
        let mut pending: Vec<_> = self.graph.node.iter().chain(functions).collect();
        while let Some(node) = pending.pop() {
            visit(node);
            pending.extend(
                node.attribute.iter().flat_map(|attribute| &attribute.g).flat_map(|graph| &graph.node),
            );
        }
    }

    /// Whether a node may draw random numbers, itself, in an inner graph or in a function.
    fn is_random(&self, node: &schema::Node) -> bool {
        let may_draw = |node| ops::is_random(node) || ops::lookup(node).is_err();
        self.draws && flow::with_inner(node).into_iter().any(may_draw)
    }

    fn unsupported(&self) -> Vec<String> {
        let functions = walk::functions(&self.model);
        let mut faults = BTreeSet::new();
        self.for_each_node(|node| {
            if !functions.contains_key(&walk::function_key(node)) {
                faults.extend(ops::lookup(node).err());
            }
        });
        faults.into_iter().collect()
    }

    fn is_laid_out_for_one_processor(&self) -> bool {
        self.graph.node.iter().any(|node| node.domain == BLOCKED_LAYOUT_DOMAIN)
    }

    fn ports(&self) -> (NamedPorts, NamedPorts, Names) {
        // Older exporters list every weight among the inputs.
        let weights: HashSet<_> = self.graph.initializer.iter().map(|tensor| &tensor.name).collect();
        let inputs = self.graph.input.iter().filter(|input| !weights.contains(&input.name));
        let mut names =
            Names::reserving(inputs.clone().chain(&self.graph.output).map(|port| port.name.as_str()));
        let mut read = |info: &schema::ValueInfo| (info.name.clone(), Port::read(info, &mut names));
        (inputs.map(&mut read).collect(), self.graph.output.iter().map(read).collect(), names)
    }
}

type NamedPorts = Vec<(String, Result<Port>)>;

/// A file whose ops, inputs and outputs we support.
pub struct Model {
    pub whole: Part,
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// It has random ops, so it takes a [`draw`] after its inputs.
    pub draws: bool,
}

impl Model {
    pub fn open(path: &Path) -> Result<Self> {
        Self::new(File::open(path)?).at(|| path.display())
    }

    pub fn new(mut file: File) -> Result<Self> {
        ensure!(
            !file.is_laid_out_for_one_processor(),
            "ONNX Runtime saved this file for one processor, with ops of `{BLOCKED_LAYOUT_DOMAIN}`; \
             use the original, or save it again at the level ORT_ENABLE_EXTENDED"
        );
        let mut faults = file.unsupported();
        if faults.len() > MOST_FAULTS_SHOWN {
            let hidden = faults.split_off(MOST_FAULTS_SHOWN).len();
            faults.push(format!("and {hidden} more"));
        }
        ensure!(faults.is_empty(), "not supported: {}; docs/onnx.md lists what is", faults.join(", "));
        walk::standard_opset(&file.model.opset_import)?;
        let (inputs, outputs, names) = file.ports();
        let checked = |ports: NamedPorts, side: &str| {
            let mut seen = HashSet::new();
            let mut checked = Vec::new();
            for (name, port) in ports {
                let place = || format!("{side} `{}`{}", name.escape_debug(), users(&file.graph, &name));
                ensure!(seen.insert(name.clone()), "{} is declared twice", place());
                checked.push(port.at(place)?);
            }
            Result::<Vec<Port>>::Ok(checked)
        };
        let inputs = checked(inputs, "input")?;
        let outputs = checked(outputs, "output")?;
        ensure!(!outputs.is_empty(), "the graph has no outputs");
        order::sort(&mut file.graph);
        fusion::fuse_integer_products(&mut file.graph);
        Ok(Self { draws: file.draws, whole: Part::whole(file, &inputs, &outputs, names), inputs, outputs })
    }

    /// Every input's shape, from those that are given.
    pub fn complete_shapes(&self, given: &[Option<&[usize]>]) -> Result<Vec<Vec<usize>>> {
        ports::complete_shapes(&self.inputs, given)
    }

    pub fn translate_with_defaults(&self) -> Result<Function> {
        match self.whole.translate(&self.complete_shapes(&vec![None; self.inputs.len()])?, &[])? {
            Translation::Done { function, .. } => Ok(function),
            Translation::NeedsData(error) => bail!("{error}"),
            Translation::InStages(_) => bail!(
                "the graph runs in stages, whose sizes depend on data; compile it with {}, and read those in the folder",
                Setting::new("samples")
            ),
        }
    }

    /// The file, with any external data brought into it.
    pub fn self_contained(&self) -> Result<Bytes> {
        let file = &self.whole.file;
        let mut copy = File::parse(file.content.clone(), file.folder.clone())?;
        if !bring_in(&mut copy.graph, &copy.store)? {
            return Ok(copy.content);
        }
        Ok(Bytes::new(schema::Model { graph: Some(copy.graph), ..copy.model }.encode_to_vec()))
    }
}

/// Moves a graph's external data into it, and says whether it had any.
fn bring_in(graph: &mut schema::Graph, store: &Store) -> Result<bool> {
    let mut had_any = false;
    let mut tensors: Vec<_> = graph.initializer.iter_mut().collect();
    for attribute in graph.node.iter_mut().flat_map(|node| &mut node.attribute) {
        tensors.extend(attribute.t.as_deref_mut());
        if let Some(inner) = &mut attribute.g {
            had_any |= bring_in(inner, store)?;
        }
    }
    for tensor in tensors.into_iter().filter(|tensor| tensor.is_external) {
        tensor.raw_data = prost::bytes::Bytes::from_owner(Mapped(store.tensor(tensor)?.bytes().clone()));
        (tensor.is_external, tensor.external_data) = (false, Vec::new());
        had_any = true;
    }
    Ok(had_any)
}

/// Names the op that reads or writes a value, for a message about that value.
fn users(graph: &schema::Graph, value: &str) -> String {
    let user = graph.node.iter().find(|node| node.input.iter().chain(&node.output).any(|name| name == value));
    user.map(|node| format!(" of {}", ops::full_name(node))).unwrap_or_default()
}
