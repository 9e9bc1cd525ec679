//! Gets and sets the fields of a message whose layout has been read.

use super::{
    FieldPath,
    body::{Body, splice},
    condition::Fields,
    header::Encoding,
    layout::{Layout, Spans},
    path::Location,
    shape::Shape,
    value::{Scalar, Value},
};

#[derive(Clone, Copy)]
pub struct View<'a> {
    pub shape: &'a Shape,
    pub layout: &'a Layout,
    pub message: &'a [u8],
    pub spans: &'a Spans,
}

impl<'a> View<'a> {
    pub fn get(&self, path: &FieldPath) -> Option<Scalar<'a>> {
        let value = decode(self.shape, self.layout, path, self.raw(path)?)?;
        Some(match self.shape.resolve(path).0 {
            Location::Body(_) => self.layout.body.normalize(value),
            Location::Named(_) | Location::KeyName => value,
        })
    }

    /// The field as a value that outlives the message. A null counts as absent.
    pub fn value(&self, path: &FieldPath) -> Option<Value> {
        match self.get(path)? {
            Scalar::Null => None,
            value => Some(value.into_owned()),
        }
    }

    /// The message's namespace, in a protocol that has them.
    #[inline]
    pub fn scope(&self) -> Option<Scalar<'a>> {
        self.get(self.shape.scope.as_ref()?)
    }

    /// The field's bytes in the message.
    pub fn raw(&self, path: &FieldPath) -> Option<&'a [u8]> {
        let Self { layout, message, spans, .. } = *self;
        let field = |position: usize| &message[spans.fields[position].range()];
        let present = |bytes: &'a [u8]| (!bytes.is_empty()).then_some(bytes);
        match self.shape.resolve(path).0 {
            Location::Named(name) => layout.header.position(name).map(field),
            Location::Body(path) => match layout.noted_key(path) {
                Some(key) => {
                    layout.body.descend(present(field(layout.header.0.len() + key))?, &path[1..])
                }
                None => layout.body.find(self.body(), path),
            },
            Location::KeyName if layout.wants_key_name => present(&message[spans.key_name.range()]),
            Location::KeyName => {
                let mut found = None;
                layout.body.scan(self.body(), |member| {
                    if layout.can_be_key_name(&member.key) {
                        found = Some(member.start);
                    }
                })?;
                Some(&self.body()[found?..])
            }
        }
    }

    /// Whether a server may read another value at this path than [`View::get`] does.
    pub fn is_ambiguous(&self, path: &FieldPath) -> bool {
        let Location::Body(path) = self.shape.resolve(path).0 else { return false };
        self.layout.body.is_ambiguous(self.body(), path)
    }

    /// Whether the field is a binary number in the header.
    pub fn is_header_number(&self, path: &FieldPath) -> bool {
        let Location::Named(name) = self.shape.resolve(path).0 else { return false };
        let mut fields = self.layout.header.0.iter();
        fields.any(|field| field.name == *name && matches!(field.encoding, Encoding::Integer(_)))
    }

    pub fn body(&self) -> &'a [u8] {
        &self.message[self.spans.body.range()]
    }

    /// A copy of the message with a field set or removed. A length prefix is left as it was.
    pub fn patch(&self, path: &FieldPath, value: Option<&Scalar>) -> Option<Vec<u8>> {
        let (location, mask) = self.shape.resolve(path);
        let merged = match mask {
            Some(mask) => {
                let old = self.get(&FieldPath { location: location.clone(), mask: None });
                let new = value.map_or(Some(0), Scalar::as_int)?;
                Some(merge_bits(old.as_ref(), new, mask))
            }
            None => None,
        };
        let value = merged.as_ref().or(value);
        match location {
            Location::Named(name) => {
                let position = self.layout.header.position(name)?;
                let mut field = Vec::new();
                let encoding = &self.layout.header.0[position].encoding;
                encoding.encode(value.unwrap_or(&Scalar::Null), &mut field)?;
                Some(splice(self.message, self.spans.fields[position].range(), &field))
            }
            Location::Body(path) if self.layout.body != Body::Bytes => {
                let body = self.layout.body.patch(self.body(), path, value)?;
                Some(splice(self.message, self.spans.body.range(), &body))
            }
            Location::Body(_) | Location::KeyName => None,
        }
    }
}

impl Fields for View<'_> {
    fn get(&self, path: &FieldPath) -> Option<Scalar<'_>> {
        View::get(self, path)
    }

    fn omits_zero(&self, path: &FieldPath) -> bool {
        self.layout.body == Body::Protobuf
            && matches!(self.shape.resolve(path).0, Location::Body(_))
    }

    /// A large value is not decoded to find out.
    fn has(&self, path: &FieldPath) -> bool {
        self.raw(path).is_some_and(|raw| {
            raw.len() > "null".len()
                || decode(self.shape, self.layout, path, raw)
                    .is_some_and(|value| value != Scalar::Null)
        })
    }
}

/// Decodes the value in a field's bytes, without normalising its spelling.
#[inline]
pub fn decode<'a>(
    shape: &Shape,
    layout: &Layout,
    path: &FieldPath,
    raw: &'a [u8],
) -> Option<Scalar<'a>> {
    let (location, mask) = shape.resolve(path);
    let value = match location {
        Location::Named(name) => {
            layout.header.0[layout.header.position(name)?].encoding.decode(raw)?
        }
        Location::Body(_) => layout.body.decode(raw)?,
        Location::KeyName => layout.body.decode_key(raw)?,
    };
    match mask {
        Some(mask) => Some(Scalar::Int(value.as_int()? & i128::from(mask))),
        None => Some(value),
    }
}

/// Returns `old` with the bits under the mask taken from `new`.
pub fn merge_bits(old: Option<&Scalar>, new: i128, mask: u64) -> Scalar<'static> {
    let (old, mask) = (old.and_then(Scalar::as_int).unwrap_or(0), i128::from(mask));
    Scalar::Int(old & !mask | new & mask)
}
