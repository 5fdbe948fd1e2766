//! The fields of an HLO instruction that say where it comes from and what it costs.

use prost::Message;

use crate::Error;
use crate::error::Malformed;
use crate::events::{Extent, Field, Source};

/// A training step's whole state may be the operands of one tuple.
const MAX_OPERANDS: usize = 1 << 18;

#[derive(Default)]
pub(super) struct Instruction {
    pub name: String,
    pub opcode: String,
    /// Of these ids only the low half, which is unique in the computation.
    pub id: u32,
    pub operands: Vec<u32>,
    pub calls: Vec<i64>,
    pub shape: Shape,
    pub metadata: Metadata,
    pub parameter: i64,
    /// Of a custom call: what it calls, and how.
    pub target: String,
    pub config: String,
    pub window: Window,
    pub convolution: ConvolutionDimensions,
    pub feature_groups: i64,
    pub batch_groups: i64,
    pub dot: DotDimensions,
}

impl Instruction {
    /// Field by field, since a constant may be too large to load.
    pub fn read(source: &mut Source, mut fields: Extent) -> Result<Self, Error> {
        let (mut read, mut operands) = (Self::default(), Vec::new());
        while let Some(field) = source.next_field(&mut fields)? {
            match field {
                (1, Field::Bytes(text)) => read.name = source.text(text)?,
                (2, Field::Bytes(text)) => read.opcode = source.text(text)?,
                (3, Field::Bytes(fields)) => read.shape = decode(source, fields)?,
                (7, Field::Bytes(fields)) => read.metadata = decode(source, fields)?,
                (9, Field::Integer(number)) => read.parameter = number,
                (15, Field::Bytes(fields)) => read.window = decode(source, fields)?,
                (16, Field::Bytes(fields)) => read.convolution = decode(source, fields)?,
                (28, Field::Bytes(text)) => read.target = source.text(text)?,
                (30, Field::Bytes(fields)) => read.dot = decode(source, fields)?,
                (35, Field::Integer(id)) => read.id = id as u32,
                (36, ids) => source.integers(ids, &mut operands, MAX_OPERANDS)?,
                (38, ids) => source.integers(ids, &mut read.calls, MAX_OPERANDS)?,
                (43, Field::Bytes(text)) if !read.target.is_empty() => read.config = source.text(text)?,
                (50, Field::Integer(count)) => read.feature_groups = count,
                (58, Field::Integer(count)) => read.batch_groups = count,
                _ => {}
            }
        }
        Ok(Self { operands: operands.into_iter().map(|id| id as u32).collect(), ..read })
    }
}

pub(super) fn decode<M: Message + Default>(source: &mut Source, fields: Extent) -> Result<M, Error> {
    let at = fields.start;
    M::decode(source.message(fields)?).map_err(|_| Malformed::Record.at(at))
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Metadata {
    #[prost(string, tag = "2")]
    pub op_name: String,
    /// Newer JAX leaves these two out, and gives only the frame.
    #[prost(string, tag = "3")]
    pub file: String,
    #[prost(int32, tag = "4")]
    pub line: i32,
    #[prost(uint32, tag = "15")]
    pub frame: u32,
}

impl Metadata {
    pub fn has_source(&self) -> bool {
        self.frame > 0 || !self.file.is_empty()
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Shape {
    #[prost(int32, tag = "2")]
    pub element_type: i32,
    #[prost(int64, repeated, tag = "3")]
    pub dimensions: Vec<i64>,
    #[prost(message, repeated, tag = "4")]
    pub tuple: Vec<Shape>,
}

impl Shape {
    /// Values of XLA's `PrimitiveType`.
    pub const F16: i32 = 10;
    pub const F32: i32 = 11;

    /// An op that has several results gives its main one first.
    pub fn main(&self) -> &Self {
        self.tuple.first().unwrap_or(self)
    }

    pub fn size(&self, dimension: i64) -> Option<f64> {
        Some(*self.dimensions.get(usize::try_from(dimension).ok()?)?.max(&0) as f64)
    }

    pub fn elements(&self) -> f64 {
        self.main().dimensions.iter().map(|size| *size.max(&0) as f64).product()
    }

    pub fn bytes(&self) -> f64 {
        let bits = match self.element_type {
            13 => return self.tuple.iter().map(Self::bytes).sum(),
            0 | 14 | 17 | 34 => 0,
            30 | 31 => 1,
            26 | 27 => 2,
            21 | 22 | 32 => 4,
            3 | 7 | 10 | 16 => 16,
            4 | 8 | 11 => 32,
            5 | 9 | 12 | 15 => 64,
            18 => 128,
            _ => 8,
        };
        self.elements() * f64::from(bits) / 8.0
    }
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct Window {
    #[prost(message, repeated, tag = "1")]
    pub dimensions: Vec<WindowDimension>,
}

#[derive(Clone, Copy, PartialEq, Message)]
pub(super) struct WindowDimension {
    #[prost(int32, tag = "1")]
    pub size: i32,
    #[prost(int32, tag = "2")]
    pub stride: i32,
    #[prost(int32, tag = "3")]
    pub padding_low: i32,
    #[prost(int32, tag = "5")]
    pub window_dilation: i32,
    #[prost(int32, tag = "6")]
    pub base_dilation: i32,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct ConvolutionDimensions {
    #[prost(int64, tag = "7")]
    pub input_batch: i64,
    #[prost(int64, tag = "8")]
    pub input_feature: i64,
    #[prost(int64, repeated, tag = "11")]
    pub input_spatial: Vec<i64>,
    #[prost(int64, tag = "10")]
    pub output_feature: i64,
    #[prost(int64, repeated, tag = "12")]
    pub output_spatial: Vec<i64>,
}

#[derive(Clone, PartialEq, Message)]
pub(super) struct DotDimensions {
    #[prost(int64, repeated, tag = "1")]
    pub lhs_contracting: Vec<i64>,
}
