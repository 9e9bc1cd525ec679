//! A mistake in a description, or in a field, condition or template that a route writes.

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{cause}")]
pub struct DescriptionError {
    /// The keys and list positions that lead from the description to the fault.
    pub key: Vec<String>,
    pub cause: String,
}

impl DescriptionError {
    /// Puts more keys in front of the path to the fault.
    pub(super) fn under(self, key: impl IntoIterator<Item = String>) -> Self {
        Self { key: key.into_iter().chain(self.key).collect(), cause: self.cause }
    }

    pub(super) fn under_variant(self, position: usize) -> Self {
        self.under(["variants".into(), position.to_string()])
    }
}

impl From<String> for DescriptionError {
    fn from(cause: String) -> Self {
        Self { key: Vec::new(), cause }
    }
}

impl From<&str> for DescriptionError {
    fn from(cause: &str) -> Self {
        cause.to_owned().into()
    }
}
