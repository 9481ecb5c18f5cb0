//! The two ways in which a portable value lies on the engine, conversions between them, and ports.
//!
//! The host lays out a port as it copies, so an input arrives in whichever form is first asked for.

use anekit_mil::{DType, Result, Tensor, TensorType, ValueId, ensure, shape};

use super::{LANES, Lowerer};
use crate::plan::{Binding, Named, View};
use crate::rules::MAX_CHANNELS;

#[derive(Clone)]
pub enum Form {
    /// The elements in their own order, in any shape of rank 4.
    Plain(ValueId),
    /// The value as a matrix of `rows` rows, transposed into `[1, channels, 1, lanes]`, in one or more
    /// tiles of channels. The lanes past `rows` hold numbers that mean nothing.
    Channels { rows: usize, tiles: Vec<ValueId> },
}

impl Form {
    pub fn channels(rows: usize, tile: ValueId) -> Self {
        Self::Channels { rows, tiles: vec![tile] }
    }
}

/// A value's forms so far; the first is the one that it was made in.
pub type Forms = Vec<Form>;

pub fn lanes(rows: usize) -> usize {
    rows.next_multiple_of(LANES)
}

/// A shape at rank 4, if only leading ones need adding or dropping.
pub fn rank_four(shape: &[usize]) -> Result<[usize; 4]> {
    let padded = shape::with_rank(shape, 4);
    let (leading, last) = padded.split_last_chunk().expect("it has four axes or more");
    ensure!(leading.iter().all(|&extent| extent == 1), "the proven forms have at most 4 axes");
    Ok(*last)
}

impl Lowerer<'_, '_> {
    /// The forms that a value has without any new copy by the host.
    fn known_forms(&mut self, value: ValueId) -> Result<Forms> {
        if !self.forms.contains_key(&value)
            && let Some(bindings) = self.knowledge.exported.get(&value).cloned()
        {
            let port = |binding: &Binding| {
                self.input(value, binding.view.clone(), rank_four(&binding.port.ty.shape)?)
            };
            let tiles = bindings.iter().map(port).collect::<Result<Vec<_>>>()?;
            let form = match bindings[0].view {
                View::Channels { rows, .. } => Form::Channels { rows, tiles },
                _ => Form::Plain(tiles[0]),
            };
            self.forms.insert(value, vec![form]);
        }
        Ok(self.forms.get(&value).cloned().unwrap_or_default())
    }

    /// The rows of the channel-first form in which a value was made or is best brought in, if any.
    pub(super) fn natural_rows(&mut self, value: ValueId) -> Result<Option<usize>> {
        Ok(match self.known_forms(value)?.first() {
            Some(Form::Channels { rows, .. }) => Some(*rows),
            Some(Form::Plain(_)) => None,
            None => {
                let is_wanted = self.knowledge.prefer_channels.contains(&value)
                    && self.source().constant(value).is_none();
                is_wanted.then(|| self.source().ty(value).rows())
            }
        })
    }

    pub(super) fn any_form(&mut self, value: ValueId) -> Result<Form> {
        match (self.known_forms(value)?.first(), self.natural_rows(value)?) {
            (Some(form), _) => Ok(form.clone()),
            (None, Some(rows)) => Ok(Form::channels(rows, self.channels(value, rows)?)),
            (None, None) => Ok(Form::Plain(self.plain(value)?)),
        }
    }

    /// The value in its own shape.
    pub(super) fn plain(&mut self, value: ValueId) -> Result<ValueId> {
        self.plain_as(value, rank_four(&self.source().ty(value).shape)?)
    }

    /// The value's elements, in their own order, in the given shape.
    pub(super) fn plain_as(&mut self, value: ValueId, shape: [usize; 4]) -> Result<ValueId> {
        if let Some(tensor) = self.source().constant(value) {
            return self.constant(tensor, shape);
        }
        let plain = match self.known_forms(value)?.first() {
            None => {
                let port = self.input(value, View::Plain, shape)?;
                self.forms.insert(value, vec![Form::Plain(port)]);
                port
            }
            Some(Form::Plain(plain)) => *plain,
            Some(Form::Channels { rows, tiles }) => {
                let joined = self.join(tiles, 1)?;
                let used = self.narrow(joined, 3, 0, *rows)?;
                self.swap(used, [1, 1, self.shape(used)[1], *rows])?
            }
        };
        self.reshape(plain, shape)
    }

    /// The value as `[1, channels, 1, lanes]`, where each of `rows` rows is a lane.
    pub(super) fn channels(&mut self, value: ValueId, rows: usize) -> Result<ValueId> {
        let channels = self.source().ty(value).count() / rows;
        let shape = [1, channels, 1, lanes(rows)];
        let forms = self.known_forms(value)?;
        for form in &forms {
            match form {
                Form::Channels { rows: made_with, tiles } if *made_with == rows => {
                    return self.join(tiles, 1);
                }
                _ => {}
            }
        }
        let padding = Tensor::zeros(TensorType::new(DType::Fp16, [lanes(rows) - rows, channels]));
        let result = if let Some(tensor) = self.source().constant(value) {
            let padded = Tensor::concat(&[super::to_fp16(tensor)?.reshape([rows, channels]), padding], 0);
            return self.constant(&padded.transpose(), shape);
        } else if forms.is_empty() {
            self.input(value, View::Channels { rows, first_channel: 0 }, shape)?
        } else {
            let mut parts = vec![self.plain_as(value, [1, rows, 1, channels])?];
            if padding.count() > 0 {
                parts.push(self.constant(&padding, [1, lanes(rows) - rows, 1, channels])?);
            }
            let padded = self.join(&parts, 1)?;
            let swapped = self.swap(padded, [1, 1, lanes(rows), channels])?;
            self.reshape(swapped, shape)?
        };
        self.forms.entry(value).or_default().push(Form::channels(rows, result));
        Ok(result)
    }

    /// An input port that holds a view of a value. Ports are numbered, so their sorted and declared orders agree.
    pub(super) fn input(&mut self, value: ValueId, view: View, shape: [usize; 4]) -> Result<ValueId> {
        let value = Named::of(self.source(), value);
        let is_derived = matches!(view, View::Placement | View::Mask { .. });
        ensure!(is_derived || value.ty.dtype.is_float(), "the engine has no {} arithmetic", value.ty.dtype);
        let is_same = |binding: &Binding| {
            binding.value.name == value.name && binding.view == view && binding.port.ty.shape == shape
        };
        if let Some(index) = self.inputs.iter().position(is_same) {
            return Ok(self.builder.function().body.inputs[index]);
        }
        let port =
            Named { name: format!("in_{:03}", self.inputs.len()), ty: TensorType::new(DType::Fp16, shape) };
        let input = self.builder.input(&port.name, port.ty.clone())?;
        self.inputs.push(Binding { port, value, view });
        Ok(input)
    }

    pub(super) fn output(&mut self, value: ValueId, view: View, mut result: ValueId) -> Result<()> {
        // A port needs a computed value of its own.
        if self.builder.is_port(result) || self.builder.function().constant(result).is_some() {
            let one = self.scalar(1.0);
            result = self.builder.op("mul", anekit_mil::args![x = result, y = one])?;
        }
        let port =
            Named { name: format!("out_{:03}", self.outputs.len()), ty: self.builder.ty(result).clone() };
        self.builder.output(&port.name, result)?;
        self.outputs.push(Binding { port, value: Named::of(self.source(), value), view });
        Ok(())
    }

    /// Returns a value in the form that it was made in.
    pub(super) fn export(&mut self, value: ValueId) -> Result<Vec<Binding>> {
        let first = self.outputs.len();
        match self.any_form(value)? {
            Form::Plain(mut plain) => {
                // `[1, channels, 1, width]` is the proven shape for a port.
                let ty = self.builder.ty(plain);
                if ty.rows() <= MAX_CHANNELS {
                    plain = self.reshape(plain, [1, ty.rows(), 1, ty.width()])?;
                }
                self.output(value, View::Plain, plain)?
            }
            Form::Channels { rows, tiles } => {
                let mut first_channel = 0;
                for tile in tiles {
                    self.output(value, View::Channels { rows, first_channel }, tile)?;
                    first_channel += self.shape(tile)[1];
                }
            }
        }
        Ok(self.outputs[first..].to_vec())
    }
}
