//! Rotary embedding, from slices and joins along the channels.

use anekit_mil::ops::Call;
use anekit_mil::{OpKind, Result, Tensor, ValueId, ensure};

use super::Lowerer;
use super::storage::Storage;

impl Lowerer<'_, '_> {
    /// A channel's partner is half a head above or below it. Slicing inside each head is not a proven
    /// form, so all channels are rolled both ways and each roll gets a sine that is zero where it is wrong.
    pub(super) fn rope(&mut self, call: &Call) -> Result<Storage> {
        let ty = call.ty("x")?;
        ensure!(ty.shape[0] == 1, "it has a batch");
        let head_size = call.ty("cos")?.width();
        let heads = ty.width() / head_size;
        // A vector has each half of a head along the width, so a head is two channels.
        let is_vector = self.is_vector(ty);
        let head_channels = if is_vector { 2 } else { head_size };
        let width = if is_vector { head_size / 2 } else { self.lanes(ty.rows()) };
        let channels = heads * head_channels;
        let by_head = [1, heads, head_channels, width];

        let mut operand = |name, channels| {
            if is_vector {
                self.plain_as(call.id(name)?, [1, channels, 1, width])
            } else {
                self.channels(call.id(name)?, ty.rows())
            }
        };
        let x = operand("x", channels)?;
        let cos = operand("cos", head_channels)?;
        let sin = operand("sin", head_channels)?;

        let mut sum = self.times_table(x, cos, by_head)?;
        let half = head_channels / 2;
        for (shift, signs) in [(half, [-1f32, 0.0]), (channels - half, [0.0, 1.0])] {
            let parts = [self.narrow(x, 1, shift, channels - shift)?, self.narrow(x, 1, 0, shift)?];
            let rolled = self.join(&parts, 1)?;
            let signed_sin = self.once(format!("signs {signs:?}"), &[sin], |this| {
                let signs = Tensor::new([head_size], signs.map(|sign| vec![sign; head_size / 2]).concat());
                let signs = this.constant(&signs, [1, head_channels, 1, head_size / head_channels])?;
                this.binary(OpKind::Mul, sin, signs)
            })?;
            let term = self.times_table(rolled, signed_sin, by_head)?;
            sum = self.binary(OpKind::Add, sum, term)?;
        }
        if is_vector {
            return Ok(Storage::Plain(sum));
        }
        Ok(Storage::channels(ty.rows(), self.reshape(sum, [1, channels, 1, width])?))
    }

    /// Multiplies each head of `x` by the same table.
    fn times_table(&mut self, x: ValueId, table: ValueId, by_head: [usize; 4]) -> Result<ValueId> {
        let [_, _, head_channels, width] = by_head;
        let x = self.reshape(x, by_head)?;
        let table = self.reshape(table, [1, 1, head_channels, width])?;
        self.binary(OpKind::Mul, x, table)
    }
}
