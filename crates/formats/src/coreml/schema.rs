//! The parts of Core ML's protobuf messages that we read. Maps are ordered by key, as `coremlc` prints them.

use std::collections::BTreeMap;

use anekit_mil::{Result, invalid};
use prost::Message;

pub fn decode<M: Message + Default>(bytes: &[u8]) -> Result<M> {
    M::decode(bytes).map_err(|error| {
        // The message starts with the path through every enclosing field, which can be very long.
        match error.to_string().rsplit(": ").next().unwrap_or_default() {
            "recursion limit reached" => invalid!("its messages nest more than 100 deep, which is the limit"),
            cause => {
                invalid!("it is truncated, or not a Core ML model ({cause}); restore or export it again")
            }
        }
    })
}

#[derive(Clone, PartialEq, Message)]
pub struct Model {
    #[prost(int32, tag = "1")]
    pub specification: i32,
    #[prost(message, optional, tag = "2")]
    pub description: Option<ModelDescription>,
    #[prost(message, optional, tag = "200")]
    pub classifier: Option<WrappedPipeline>,
    #[prost(message, optional, tag = "201")]
    pub regressor: Option<WrappedPipeline>,
    #[prost(message, optional, tag = "202")]
    pub pipeline: Option<Pipeline>,
    #[prost(message, optional, tag = "502")]
    pub program: Option<Program>,
    #[prost(
        oneof = "OtherKind",
        tags = "300, 301, 302, 303, 400, 401, 402, 403, 404, 500, 555, 556, 610, 2002"
    )]
    pub other: Option<OtherKind>,
}

/// A [`Model`] of which only the kind is read.
#[derive(Clone, PartialEq, Message)]
pub struct Kind {
    #[prost(
        oneof = "OtherKind",
        tags = "300, 301, 302, 303, 400, 401, 402, 403, 404, 500, 555, 556, 610, 2002"
    )]
    pub other: Option<OtherKind>,
}

/// The kinds of model that are not programs, which we only name.
#[derive(Clone, PartialEq, prost::Oneof)]
pub enum OtherKind {
    #[prost(message, tag = "500")]
    NeuralNetwork(Skipped),
    #[prost(message, tag = "303")]
    NeuralNetworkRegressor(Skipped),
    #[prost(message, tag = "403")]
    NeuralNetworkClassifier(Skipped),
    #[prost(message, tag = "300")]
    GlmRegressor(Skipped),
    #[prost(message, tag = "400")]
    GlmClassifier(Skipped),
    #[prost(message, tag = "301")]
    SupportVectorRegressor(Skipped),
    #[prost(message, tag = "401")]
    SupportVectorClassifier(Skipped),
    #[prost(message, tag = "302")]
    TreeEnsembleRegressor(Skipped),
    #[prost(message, tag = "402")]
    TreeEnsembleClassifier(Skipped),
    #[prost(message, tag = "404")]
    NearestNeighborsClassifier(Skipped),
    #[prost(message, tag = "555")]
    CustomModel(Skipped),
    #[prost(message, tag = "556")]
    LinkedModel(Skipped),
    #[prost(message, tag = "610")]
    NonMaximumSuppression(Skipped),
    #[prost(message, tag = "2002")]
    VisionFeaturePrint(Skipped),
}

#[derive(Clone, PartialEq, Message)]
pub struct Skipped {}

#[derive(Clone, PartialEq, Message)]
pub struct WrappedPipeline {
    #[prost(message, optional, tag = "1")]
    pub pipeline: Option<Pipeline>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Pipeline {
    #[prost(message, repeated, tag = "1")]
    pub models: Vec<Model>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ModelDescription {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Feature>,
    #[prost(message, repeated, tag = "10")]
    pub outputs: Vec<Feature>,
    #[prost(message, repeated, tag = "20")]
    pub functions: Vec<FunctionDescription>,
    #[prost(string, tag = "21")]
    pub default_function: String,
}

#[derive(Clone, PartialEq, Message)]
pub struct FunctionDescription {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, repeated, tag = "2")]
    pub inputs: Vec<Feature>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Feature {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "3")]
    pub ty: Option<FeatureType>,
}

#[derive(Clone, PartialEq, Message)]
pub struct FeatureType {
    #[prost(message, optional, tag = "4")]
    pub image: Option<ImageFeature>,
    #[prost(message, optional, tag = "5")]
    pub array: Option<ArrayFeature>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ArrayFeature {
    #[prost(int64, repeated, tag = "1")]
    pub shape: Vec<i64>,
    #[prost(int32, tag = "2")]
    pub dtype: i32,
    #[prost(message, optional, tag = "21")]
    pub enumerated: Option<Shapes>,
    #[prost(message, optional, tag = "31")]
    pub ranges: Option<Ranges>,
    /// At most one of these three is present.
    #[prost(int32, optional, tag = "41")]
    pub int_default: Option<i32>,
    #[prost(float, optional, tag = "51")]
    pub float_default: Option<f32>,
    #[prost(double, optional, tag = "61")]
    pub double_default: Option<f64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Shapes {
    #[prost(message, repeated, tag = "1")]
    pub shapes: Vec<Longs>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Ranges {
    #[prost(message, repeated, tag = "1")]
    pub ranges: Vec<Range>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Range {
    #[prost(uint64, tag = "1")]
    pub lowest: u64,
    #[prost(int64, tag = "2")]
    pub highest: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageFeature {
    #[prost(int64, tag = "1")]
    pub width: i64,
    #[prost(int64, tag = "2")]
    pub height: i64,
    #[prost(int32, tag = "3")]
    pub colours: i32,
    #[prost(message, optional, tag = "21")]
    pub enumerated: Option<ImageSizes>,
    #[prost(message, optional, tag = "31")]
    pub ranges: Option<ImageRanges>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageSizes {
    #[prost(message, repeated, tag = "1")]
    pub sizes: Vec<ImageSize>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageSize {
    #[prost(int64, tag = "1")]
    pub width: i64,
    #[prost(int64, tag = "2")]
    pub height: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct ImageRanges {
    #[prost(message, optional, tag = "1")]
    pub width: Option<Range>,
    #[prost(message, optional, tag = "2")]
    pub height: Option<Range>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Program {
    #[prost(int64, tag = "1")]
    pub version: i64,
    #[prost(btree_map = "string, message", tag = "2")]
    pub functions: BTreeMap<String, Function>,
    #[prost(btree_map = "string, message", tag = "4")]
    pub attributes: BTreeMap<String, Value>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Function {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Declaration>,
    #[prost(string, tag = "2")]
    pub opset: String,
    #[prost(btree_map = "string, message", tag = "3")]
    pub blocks: BTreeMap<String, Block>,
    #[prost(btree_map = "string, message", tag = "4")]
    pub attributes: BTreeMap<String, Value>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Block {
    #[prost(message, repeated, tag = "1")]
    pub inputs: Vec<Declaration>,
    #[prost(string, repeated, tag = "2")]
    pub outputs: Vec<String>,
    #[prost(message, repeated, tag = "3")]
    pub ops: Vec<Op>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Op {
    #[prost(string, tag = "1")]
    pub kind: String,
    #[prost(btree_map = "string, message", tag = "2")]
    pub args: BTreeMap<String, Argument>,
    #[prost(message, repeated, tag = "3")]
    pub results: Vec<Declaration>,
    #[prost(message, repeated, tag = "4")]
    pub blocks: Vec<Block>,
    #[prost(btree_map = "string, message", tag = "5")]
    pub attributes: BTreeMap<String, Value>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Argument {
    #[prost(message, repeated, tag = "1")]
    pub bindings: Vec<Binding>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Binding {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, boxed, tag = "2")]
    pub value: Option<Box<Value>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Declaration {
    #[prost(string, tag = "1")]
    pub name: String,
    #[prost(message, optional, tag = "2")]
    pub ty: Option<Type>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Type {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<TensorType>,
    #[prost(message, optional, boxed, tag = "2")]
    pub list: Option<Box<ListType>>,
    #[prost(message, optional, tag = "3")]
    pub tuple: Option<TupleType>,
    #[prost(message, optional, boxed, tag = "4")]
    pub dict: Option<Box<DictType>>,
    #[prost(message, optional, boxed, tag = "5")]
    pub state: Option<Box<StateType>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TensorType {
    #[prost(int32, tag = "1")]
    pub dtype: i32,
    #[prost(int64, tag = "2")]
    pub rank: i64,
    #[prost(message, repeated, tag = "3")]
    pub dims: Vec<Dimension>,
}

#[derive(Clone, PartialEq, Message)]
pub struct ListType {
    #[prost(message, optional, boxed, tag = "1")]
    pub item: Option<Box<Type>>,
    #[prost(message, optional, tag = "2")]
    pub length: Option<Dimension>,
}

#[derive(Clone, PartialEq, Message)]
pub struct TupleType {
    #[prost(message, repeated, tag = "1")]
    pub items: Vec<Type>,
}

#[derive(Clone, PartialEq, Message)]
pub struct DictType {
    #[prost(message, optional, boxed, tag = "1")]
    pub key: Option<Box<Type>>,
    #[prost(message, optional, boxed, tag = "2")]
    pub value: Option<Box<Type>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct StateType {
    #[prost(message, optional, boxed, tag = "1")]
    pub content: Option<Box<Type>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Dimension {
    #[prost(message, optional, tag = "1")]
    pub known: Option<Extent>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Extent {
    #[prost(uint64, tag = "1")]
    pub size: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Value {
    #[prost(message, optional, tag = "2")]
    pub ty: Option<Type>,
    #[prost(message, optional, boxed, tag = "3")]
    pub immediate: Option<Box<Immediate>>,
    #[prost(message, optional, tag = "5")]
    pub blob: Option<Blob>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Blob {
    #[prost(string, tag = "1")]
    pub path: String,
    #[prost(uint64, tag = "2")]
    pub offset: u64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Immediate {
    #[prost(message, optional, tag = "1")]
    pub tensor: Option<Elements>,
    #[prost(message, optional, tag = "2")]
    pub tuple: Option<Values>,
    #[prost(message, optional, tag = "3")]
    pub list: Option<Values>,
    #[prost(message, optional, tag = "4")]
    pub dict: Option<Pairs>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Values {
    #[prost(message, repeated, tag = "1")]
    pub values: Vec<Value>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Pairs {
    #[prost(message, repeated, tag = "1")]
    pub pairs: Vec<Pair>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Pair {
    #[prost(message, optional, tag = "1")]
    pub key: Option<Value>,
    #[prost(message, optional, tag = "2")]
    pub value: Option<Value>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Elements {
    #[prost(message, optional, tag = "1")]
    pub floats: Option<Floats>,
    #[prost(message, optional, tag = "2")]
    pub ints: Option<Longs>,
    #[prost(message, optional, tag = "3")]
    pub bools: Option<Longs>,
    #[prost(message, optional, tag = "4")]
    pub strings: Option<Strings>,
    #[prost(message, optional, tag = "5")]
    pub longs: Option<Longs>,
    #[prost(message, optional, tag = "6")]
    pub doubles: Option<Doubles>,
    #[prost(message, optional, tag = "7")]
    pub bytes: Option<Raw>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Floats {
    #[prost(float, repeated, tag = "1")]
    pub values: Vec<f32>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Doubles {
    #[prost(double, repeated, tag = "1")]
    pub values: Vec<f64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Longs {
    #[prost(int64, repeated, tag = "1")]
    pub values: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Strings {
    #[prost(string, repeated, tag = "1")]
    pub values: Vec<String>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Raw {
    #[prost(bytes, tag = "1")]
    pub values: Vec<u8>,
}
