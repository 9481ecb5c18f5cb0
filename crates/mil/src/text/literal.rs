//! Parses types, typed values and attribute lists.

use super::lexer::{Cursor, Kind, unquote};
use super::number::parse_float;
use crate::{BlobRef, DType, Defect, Literal, Payload, Result, Tensor, TensorType, Type, shape};

impl Cursor<'_> {
    pub fn ty(&mut self) -> Result<Type> {
        let word = self.take(Kind::Word, "a type")?;
        if let Some(dtype) = DType::from_name(word.text) {
            return Ok(TensorType::new(dtype, []).into());
        }
        if word.text == "tuple" {
            return Ok(Type::Tuple(self.list(["<", ">"], Self::ty)?));
        }
        if word.text == "pixel_buffer" {
            return Err(self.defect(
                &word,
                Defect::PixelBuffer,
                "a pixel buffer is not supported; declare a tensor",
            ));
        }
        if !["tensor", "state", "list", "dict"].contains(&word.text) {
            return Err(self.error(&word, format!("`{}` is not a type", word.text)));
        }
        self.open("<")?;
        let first = Box::new(self.ty()?);
        if word.text != "state" {
            self.expect(",")?;
        }
        let ty = match (word.text, &*first) {
            ("state", _) => Type::State(first),
            ("list", _) => Type::List(first, self.dimension()?),
            ("dict", _) => Type::Dict(first, Box::new(self.ty()?)),
            (_, Type::Tensor(element)) if element.rank() == 0 => {
                let dims = self.list(["[", "]"], Self::dimension)?;
                let known: Vec<_> = dims.iter().map(|dim| dim.unwrap_or(1)).collect();
                shape::checked_count(&known).map_err(|fault| self.error(&word, fault))?;
                Type::from_dims(element.dtype, dims)
            }
            _ => return Err(self.error(&word, "a tensor's elements must be scalars")),
        };
        self.close(">")?;
        Ok(ty)
    }

    fn dimension(&mut self) -> Result<Option<usize>> {
        if self.eat("?") {
            return Ok(None);
        }
        if self.current.text.parse::<i64>().is_ok_and(|extent| extent < 0) {
            let message = format!("a dimension cannot be {}", self.current.text);
            return Err(self.defect(&self.current, Defect::NegativeDimension, message));
        }
        let extent =
            self.current.text.parse().map_err(|_| self.expected("a dimension (a whole number or `?`)"))?;
        self.advance();
        Ok(Some(extent))
    }

    pub fn attributes(&mut self) -> Result<Vec<(String, Literal)>> {
        if !self.at("[") {
            return Ok(Vec::new());
        }
        self.list(["[", "]"], |cursor| {
            let name = cursor.take(Kind::Word, "an attribute's name")?.text.to_string();
            cursor.expect("=")?;
            Ok((name, cursor.literal()?))
        })
    }

    pub fn literal(&mut self) -> Result<Literal> {
        let ty = self.ty()?;
        self.open("(")?;
        let literal = match ty {
            Type::Tensor(ty) if self.at("BLOBFILE") => self.blob(ty)?,
            Type::Tensor(ty) if ty.dtype != DType::String => Literal::Tensor(self.tensor(ty)?),
            Type::Tensor(ty) if ty.rank() == 0 => {
                Literal::Text(unquote(self.take(Kind::Text, "a string")?.text))
            }
            ty => Literal::Structured(ty, self.payload()?),
        };
        self.close(")")?;
        Ok(literal)
    }

    fn blob(&mut self, ty: TensorType) -> Result<Literal> {
        let keyword = self.advance();
        let mut path = None;
        let mut offset = None;
        self.list(["(", ")"], |cursor| {
            let field = cursor.take(Kind::Word, "`path` or `offset`")?;
            cursor.expect("=")?;
            match (field.text, cursor.literal()?) {
                ("path", Literal::Text(text)) => path = Some(text),
                ("offset", Literal::Tensor(number)) if number.dtype().is_integer() && number.count() == 1 => {
                    offset = u64::try_from(number.integer(0)).ok();
                }
                _ => return Err(cursor.error(&field, "BLOBFILE takes a string `path` and a uint64 `offset`")),
            }
            Ok(())
        })?;
        match path.zip(offset) {
            Some((path, offset)) => Ok(Literal::Blob(BlobRef { ty, path, offset })),
            None => Err(self.error(&keyword, "BLOBFILE needs both a `path` and an `offset`")),
        }
    }

    fn tensor(&mut self, ty: TensorType) -> Result<Tensor> {
        let dtype = ty.dtype;
        if dtype.is_float() {
            let mut numbers = Vec::new();
            self.elements(&ty, 0, &mut |text| parse_float(text).map(|number| numbers.push(number)))?;
            return Ok(Tensor::from_numbers(ty, numbers));
        }
        let mut integers = Vec::new();
        self.elements(&ty, 0, &mut |text| {
            let integer = match dtype {
                DType::Bool => text.parse::<bool>().ok()?.into(),
                _ => text.parse().ok().filter(|integer| dtype.integer_range().contains(integer))?,
            };
            integers.push(integer);
            Some(())
        })?;
        Ok(Tensor::from_integers(ty, integers))
    }

    /// Hands over each element below `axis`. A tensor nests one bracket for each axis, or is one flat list.
    fn elements(
        &mut self,
        ty: &TensorType,
        axis: usize,
        accept: &mut impl FnMut(&str) -> Option<()>,
    ) -> Result<()> {
        if axis == ty.rank() {
            accept(self.current.text)
                .ok_or_else(|| self.expected(&format!("a value of type {}", ty.dtype)))?;
            self.advance();
            return Ok(());
        }
        let bracket = self.current.clone();
        let flat = axis == 0 && self.following.text != "[";
        let (inner, expected) = if flat { (ty.rank(), ty.count()) } else { (axis + 1, ty.shape[axis]) };
        let found = self.list(["[", "]"], |cursor| cursor.elements(ty, inner, accept))?.len();
        if found != expected {
            return Err(
                self.error(&bracket, format!("{ty} needs {expected} entries here, but there are {found}"))
            );
        }
        Ok(())
    }

    fn payload(&mut self) -> Result<Payload> {
        Ok(match (self.current.kind, self.current.text) {
            (Kind::Text, _) => Payload::Text(unquote(self.advance().text)),
            (Kind::Word | Kind::Number, _) => Payload::Word(self.advance().text.into()),
            (_, "[") => Payload::List(self.list(["[", "]"], Self::payload)?),
            (_, "(") => Payload::Tuple(self.list(["(", ")"], Self::payload)?),
            (_, "{") => Payload::Dict(self.list(["{", "}"], |cursor| {
                cursor.open("{")?;
                let key = cursor.payload()?;
                cursor.expect(",")?;
                let value = cursor.payload()?;
                cursor.close("}")?;
                Ok((key, value))
            })?),
            _ => return Err(self.expected("a value")),
        })
    }
}
