//! What ties a reply to its request.

use std::{fmt, sync::Arc};

use bytes::Bytes;

use super::value::{Scalar, ShortBytes};

/// No text holds this byte, so the scope's end is never in doubt.
const END_OF_SCOPE: u8 = 0xff;

/// The id within its scope or, in a protocol with no ids, the reply's route. Two spellings of one
/// value, such as `1.0` and `1`, are the same id.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Id(Form);

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
enum Form {
    /// The usual id, which needs no allocation.
    Number(i64),
    Key(Arc<[u8]>),
}

impl Id {
    pub(super) fn new(id: &Scalar, scope: Option<&Scalar>) -> Self {
        if let (Scalar::Int(number), None) = (id, scope)
            && let Ok(number) = i64::try_from(*number)
        {
            return Self(Form::Number(number));
        }
        let mut key = ShortBytes::new();
        if let Some(scope) = scope {
            scope.write_key(&mut key);
            key.push(END_OF_SCOPE);
        }
        id.write_key(&mut key);
        Self(Form::Key(key[..].into()))
    }

    pub fn heap_bytes(&self) -> usize {
        match &self.0 {
            Form::Number(_) => 0,
            Form::Key(key) => key.len(),
        }
    }

    /// Bytes that are equal exactly when the ids are.
    pub fn to_bytes(&self) -> Bytes {
        match &self.0 {
            Form::Number(number) => Scalar::Int((*number).into()).to_bytes(),
            Form::Key(key) => Bytes::copy_from_slice(key),
        }
    }
}

impl fmt::Display for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = self.to_bytes();
        for (position, part) in key.splitn(2, |&byte| byte == END_OF_SCOPE).enumerate() {
            f.write_str(if position == 0 { "" } else { " " })?;
            match part {
                [b'\'', text @ ..] => write!(f, "{:?}", String::from_utf8_lossy(text))?,
                [b'0'] | [] => f.write_str("null")?,
                [_, text @ ..] => write!(f, "{}", text.escape_ascii())?,
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Id {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Id({self})")
    }
}
