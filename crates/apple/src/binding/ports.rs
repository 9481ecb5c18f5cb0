//! A loaded program's ports, from its `modelAttributes`.
//!
//! A request binds surfaces by symbol index. Symbols are in no dependable order, and a wrong index gives
//! wrong numbers without an error, so each port is traced by name from its index to its layout.

use anekit_mil::device::{Layout, Port, Ports};
use anekit_mil::{DType, Error, Result};

use super::property::{Found, Property};

/// One MIL function of a loaded program.
#[derive(Clone)]
pub struct Procedure {
    pub index: usize,
    pub inputs: Vec<Symbol>,
    pub outputs: Vec<Symbol>,
}

#[derive(Clone)]
pub struct Symbol {
    /// Counted over all procedures.
    pub index: usize,
    pub port: Port,
}

impl Procedure {
    /// The function of this name; by default `main`, or else the first.
    pub fn find(attributes: &Property, name: Option<&str>) -> Result<Self> {
        let default = || {
            let names = attributes
                .get("ANEFModelDescription")
                .ok()?
                .table("kANEFModelProcedureNameToIDMapKey")
                .ok()?;
            names
                .iter()
                .min_by_key(|(name, index)| (name != "main", index.as_count()))
                .map(|(name, _)| name.as_str())
        };
        Self::named(attributes, name.or_else(default).unwrap_or("main")).map_err(|problem| {
            Error::system(format!(
                "cannot use the ports that Apple's runtime reports: {problem}; this version of macOS may \
                 have changed its private interface"
            ))
        })
    }

    fn named(attributes: &Property, name: &str) -> Found<Self> {
        let description = attributes.get("ANEFModelDescription")?;
        let names = description.table("kANEFModelProcedureNameToIDMapKey")?;
        let (name, index) =
            only_or(names, |(key, _)| key == name).ok_or(format!("no function is named {name}"))?;
        let index = index.as_count().ok_or(format!("the index of {name} is not a number"))?;
        let procedures = description.list("ANEFModelProcedures")?;
        let procedure = procedures.iter().find(|entry| entry.count("ANEFModelProcedureID") == Ok(index));
        let procedure = procedure.ok_or(format!("ANEFModelProcedures lacks procedure {index}"))?;
        let status = only_or(attributes.list("NetworkStatusList")?, |status| status.text("Name") == Ok(name));
        let status = status.ok_or(format!("NetworkStatusList lacks {name}"))?;
        let side = |side: &str| {
            symbols(
                description.list(&format!("kANEFModel{side}SymbolsArrayKey"))?,
                procedure.list(&format!("ANEFModel{side}SymbolIndexArray"))?,
                status.list(&format!("Live{side}List"))?,
            )
        };
        Ok(Self { index, inputs: side("Input")?, outputs: side("Output")? })
    }

    pub fn ports(&self) -> Ports {
        let ports = |symbols: &[Symbol]| symbols.iter().map(|symbol| symbol.port.clone()).collect();
        Ports { inputs: ports(&self.inputs), outputs: ports(&self.outputs) }
    }
}

fn only_or<T>(items: &[T], wanted: impl Fn(&T) -> bool) -> Option<&T> {
    items.iter().find(|item| items.len() == 1 || wanted(item))
}

fn symbols(names: &[Property], indices: &[Property], live: &[Property]) -> Found<Vec<Symbol>> {
    if indices.len() != live.len() {
        return Err(format!("there are {} symbols for {} live ports", indices.len(), live.len()));
    }
    let mut symbols: Vec<Symbol> = Vec::new();
    for index in indices {
        let index = index.as_count().ok_or("a symbol index is not a number")?;
        let Some(Property::Text(name)) = names.get(index) else {
            return Err(format!("symbol {index} has no name"));
        };
        let name = port_name(name);
        if symbols.iter().any(|symbol| symbol.port.name == name) {
            return Err(format!("port {name} is listed twice"));
        }
        let entry = ["Symbol", "Name"]
            .iter()
            .find_map(|key| live.iter().find(|entry| entry.text(key).map(port_name) == Ok(name)))
            .ok_or(format!("port {name} has no layout"))?;
        let layout = layout(entry).map_err(|problem| format!("in port {name}, {problem}"))?;
        symbols.push(Symbol { index, port: Port { name: name.into(), layout } });
    }
    Ok(symbols)
}

fn port_name(symbol: &str) -> &str {
    symbol.strip_suffix("@output").unwrap_or(symbol)
}

fn layout(entry: &Property) -> Found<Layout> {
    let dtype = match entry.text("Type")? {
        "Float16" => DType::Fp16,
        "Float32" => DType::Fp32,
        "Int8" => DType::Int8,
        "UInt8" => DType::UInt8,
        "Int32" => DType::Int32,
        "Int64" => DType::Int64,
        other => return Err(format!("the type {other} is unknown")),
    };
    let positive = |key| match entry.count(key)? {
        0 => Err(format!("{key} is 0")),
        count => Ok(count),
    };
    let channels = positive("Channels")?;
    let plane = positive("PlaneStride")?;
    // An outer axis may be left out. It then has one element, so its stride only has to span the finer axes.
    let outer_axis = |extent_key, stride_key, span: usize| -> Found<(usize, usize)> {
        let extent = if entry.get(extent_key).is_ok() { positive(extent_key)? } else { 1 };
        if extent == 1 && entry.get(stride_key).is_err() {
            return Ok((extent, span));
        }
        Ok((extent, positive(stride_key)?))
    };
    let (depth, slice) = outer_axis("Depth", "DepthStride", channels.saturating_mul(plane))?;
    let (batches, batch) = outer_axis("Batches", "BatchStride", depth.saturating_mul(slice))?;
    let layout = Layout {
        dtype,
        extents: [batches, depth, channels, positive("Height")?, positive("Width")?],
        strides: [batch, slice, plane, positive("RowStride")?],
    };
    check_strides(&layout)?;
    Ok(layout)
}

/// Each axis must step over everything that the finer axes span, and every offset must fit an `isize`.
fn check_strides(layout: &Layout) -> Found<()> {
    let Layout { dtype, extents, strides } = *layout;
    let mut axes: Vec<_> =
        strides.into_iter().zip(extents).map(|(stride, extent)| (stride as u128, extent as u128)).collect();
    axes.sort_unstable();
    let mut span = layout.width() as u128 * dtype.bytes(1) as u128;
    for (stride, extent) in axes {
        if extent > 1 && stride < span {
            return Err(format!("the strides {strides:?} overlap for {dtype} {extents:?}"));
        }
        span += stride * (extent - 1);
        if span.max(stride * extent) > isize::MAX as u128 {
            return Err(format!("{dtype} {extents:?} with strides {strides:?} does not fit in memory"));
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::Property::{List, Number, Table, Text};
    use super::*;

    fn table<const N: usize>(entries: [(&str, Property); N]) -> Property {
        Table(entries.map(|(key, value)| (key.to_owned(), value)).into())
    }

    fn texts(texts: &[&str]) -> Property {
        List(texts.iter().map(|&text| Text(text.into())).collect())
    }

    fn live(name: &str, width: i64) -> Property {
        table([
            ("Name", Text(name.into())),
            ("Type", Text("Float16".into())),
            ("Batches", Number(1)),
            ("Depth", Number(1)),
            ("Channels", Number(2)),
            ("Height", Number(3)),
            ("Width", Number(width)),
            ("BatchStride", Number(384)),
            ("DepthStride", Number(384)),
            ("PlaneStride", Number(192)),
            ("RowStride", Number(64)),
        ])
    }

    /// Two functions, with no two lists in the same order.
    fn attributes(main_inputs: [i64; 2]) -> Property {
        let procedure = |id, inputs: &[i64], output| {
            table([
                ("ANEFModelProcedureID", Number(id)),
                ("ANEFModelInputSymbolIndexArray", List(inputs.iter().copied().map(Number).collect())),
                ("ANEFModelOutputSymbolIndexArray", List(vec![Number(output)])),
            ])
        };
        let status = |name: &str, inputs, output| {
            table([
                ("Name", Text(name.into())),
                ("LiveInputList", List(inputs)),
                ("LiveOutputList", List(vec![output])),
            ])
        };
        let description = table([
            ("kANEFModelInputSymbolsArrayKey", texts(&["a", "a", "b"])),
            ("kANEFModelOutputSymbolsArrayKey", texts(&["z@output", "y@output"])),
            ("kANEFModelProcedureNameToIDMapKey", table([("other", Number(0)), ("main", Number(1))])),
            ("ANEFModelProcedures", List(vec![procedure(1, &main_inputs, 1), procedure(0, &[0], 0)])),
        ]);
        let statuses = vec![
            status("other", vec![live("a", 9)], live("z@output", 9)),
            status("main", vec![live("a", 1), live("b", 2)], live("y@output", 3)),
        ];
        table([("ANEFModelDescription", description), ("NetworkStatusList", List(statuses))])
    }

    #[test]
    fn traces_each_port_by_name() {
        let main = Procedure::find(&attributes([2, 1]), None).unwrap();
        let symbols = main.inputs.iter().chain(&main.outputs);
        let found: Vec<_> =
            symbols.map(|Symbol { index, port }| (*index, &*port.name, port.layout.width())).collect();
        assert_eq!((main.index, found), (1, vec![(2, "b", 2), (1, "a", 1), (1, "y", 3)]));
    }

    #[test]
    fn refuses_tables_that_disagree() {
        let problem = |attributes| Procedure::named(&attributes, "main").err().unwrap();
        assert_eq!(problem(attributes([2, 3])), "symbol 3 has no name");
        assert_eq!(problem(attributes([0, 1])), "port a is listed twice");
        assert_eq!(problem(table([])), "ANEFModelDescription is missing");
    }

    #[test]
    fn refuses_unusable_layouts() {
        for (key, value, expected) in [
            ("RowStride", Number(0), "RowStride is 0"),
            ("Width", Number(33), "overlap"),
            ("PlaneStride", Number(128), "overlap"),
            ("PlaneStride", Number(i64::MAX), "does not fit"),
            ("Height", Number(-1), "Height is not a number"),
            ("Type", Text("Float8".into()), "Float8 is unknown"),
        ] {
            let Table(mut entries) = live("x", 32) else { unreachable!() };
            entries.insert(0, (key.into(), value));
            let problem = layout(&Table(entries)).unwrap_err();
            assert!(problem.contains(expected), "{problem}");
        }
    }
}
