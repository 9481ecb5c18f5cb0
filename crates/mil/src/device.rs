//! What the Neural Engine and its simulator have in common: MIL text and weight bytes go in, and data
//! moves through surfaces that are bound to named, strided ports.

use std::any::Any;
use std::sync::Arc;
use std::time::Duration;

use crate::{Bytes, DType, Result, Tensor, TensorType, ensure, shape};

/// A program just as Apple's compiler gets it.
#[derive(Clone, Debug)]
pub struct Source {
    pub text: String,
    /// The content of [`WEIGHT_FILE`](crate::blob::WEIGHT_FILE).
    pub weights: Bytes,
}

impl Source {
    /// A name that only equal programs share.
    pub fn digest(&self) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(self.weights.digest().as_bytes()).update(self.text.as_bytes());
        hasher.finalize().to_hex().to_string()
    }
}

/// Hears, on any thread, that a submitted request has ended.
pub trait Listener: Send + Sync {
    fn finished(&self, ticket: u64, outcome: Result<()>);
}

/// Keeps a program from being unloaded to make room for another, until it is dropped.
pub type PinGuard = Arc<dyn Any + Send + Sync>;

pub trait Engine: Send + Sync + 'static {
    /// One function of a loaded program.
    type Program: Send + Sync;
    /// Memory that both the host and the engine can reach. Clones share it.
    type Surface: Surface;
    /// A program with a surface bound to every port. It keeps them all alive.
    type Request: Send;

    /// Compiles and loads a program, and gives its function `main`, or else its first.
    fn load(&self, source: &Source) -> Result<(Self::Program, Ports)>;

    /// Another function of a loaded program.
    fn function(&self, program: &Self::Program, name: &str) -> Result<(Self::Program, Ports)>;
    /// A surface of at least `bytes` bytes, all zero.
    fn surface(&self, bytes: usize) -> Result<Self::Surface>;
    /// Binds surfaces in the order of the program's [`Ports`].
    fn bind(
        &self,
        program: &Self::Program,
        inputs: &[Self::Surface],
        outputs: &[Self::Surface],
    ) -> Result<Self::Request>;
    /// Runs the program and waits for its outputs.
    fn evaluate(&self, request: &mut Self::Request) -> Result<()>;

    /// Starts the program. Unless this fails, `listener` hears of its end once at most. False means that this
    /// engine has no queue of its own, and nothing was started.
    fn submit(
        &self,
        _request: &mut Self::Request,
        _listener: Arc<dyn Listener>,
        _ticket: u64,
    ) -> Result<bool> {
        Ok(false)
    }

    /// Loads the program again if it has had to make room, and keeps it loaded.
    fn pin(&self, _program: &Self::Program) -> Result<PinGuard> {
        Ok(Arc::new(()))
    }

    /// How many requests of this program may be in flight at once.
    fn queue_depth(&self, _program: &Self::Program) -> usize {
        1
    }

    /// How long the hardware worked on the last run, if it says.
    fn hardware_time(&self, _request: &Self::Request) -> Option<Duration> {
        None
    }
}

pub trait Surface: Clone + Send + Sync {
    fn read<R>(&self, access: impl FnOnce(&[u8]) -> R) -> Result<R>;
    fn write<R>(&self, access: impl FnOnce(&mut [u8]) -> R) -> Result<R>;
}

/// A loaded program's ports, in the device's order, which need not be the text's.
#[derive(Clone, Debug)]
pub struct Ports {
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Port {
    pub name: String,
    pub layout: Layout,
}

/// How a tensor lies in a surface, whatever its rank in MIL.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub dtype: DType,
    /// Batches, depth, channels, height and width.
    pub extents: [usize; 5],
    /// Bytes from one batch, depth slice, channel and row to the next.
    pub strides: [usize; 4],
}

impl Layout {
    /// The engine pads each row to a multiple of this many bytes.
    pub const ROW_ALIGNMENT: usize = 64;

    /// The layout that the engine is reported to choose for a port of rank 5 or less.
    pub fn padded(ty: &TensorType) -> Self {
        let extents = match shape::with_rank(&ty.shape, 4)[..] {
            [batches, channels, height, width] => [batches, 1, channels, height, width],
            [batches, depth, channels, height, width] => [batches, depth, channels, height, width],
            _ => unreachable!("ranks above 5 are refused before ports are laid out"),
        };
        let row = ty.dtype.bytes(extents[4]).next_multiple_of(Self::ROW_ALIGNMENT);
        let plane = row * extents[3];
        let volume = plane * extents[2];
        Self { dtype: ty.dtype, extents, strides: [volume * extents[1], volume, plane, row] }
    }

    pub fn width(&self) -> usize {
        self.extents[4]
    }

    pub fn rows(&self) -> usize {
        self.extents[..4].iter().product()
    }

    /// The position in the surface of a row's first byte, counting rows over all outer axes.
    pub fn row_start(&self, row: usize) -> usize {
        shape::offset(row, &self.extents[..4], &self.strides.map(|stride| stride as isize)) as usize
    }

    /// The size that a surface needs.
    pub fn bytes(&self) -> usize {
        let last_row_end = self.row_start(self.rows() - 1) + self.dtype.bytes(self.width());
        last_row_end.max(self.extents[0] * self.strides[0])
    }

    /// Copies a tensor into the first columns of each row, leaving the other bytes as they are.
    pub fn write(&self, tensor: &Tensor, surface: &mut [u8]) {
        let tensor = tensor.cast(self.dtype);
        for (row, data) in tensor.bytes().chunks_exact(tensor.bytes().len() / self.rows()).enumerate() {
            surface[self.row_start(row)..][..data.len()].copy_from_slice(data);
        }
    }

    /// Copies out the first `columns` of each row, as a matrix.
    pub fn read(&self, surface: &[u8], columns: usize) -> Tensor {
        let length = self.dtype.bytes(columns);
        let mut bytes = Vec::with_capacity(self.rows() * length);
        for row in 0..self.rows() {
            bytes.extend_from_slice(&surface[self.row_start(row)..][..length]);
        }
        Tensor::from_bytes(TensorType::new(self.dtype, [self.rows(), columns]), Bytes::new(bytes))
            .expect("every row was copied")
    }

    /// Checks that the device lays out the tensor that the program declares.
    pub fn check(&self, declared: &TensorType) -> Result<()> {
        ensure!(
            (self.dtype, self.rows(), self.width()) == (declared.dtype, declared.rows(), declared.width()),
            "it is declared as {declared}, but the device reports {} {:?}",
            self.dtype,
            self.extents
        );
        Ok(())
    }
}
