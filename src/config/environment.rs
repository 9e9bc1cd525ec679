//! Fills `${NAME}` and `${NAME:-default}` in the file's strings from the environment.
//!
//! It works on parsed values, so a variable's text cannot add keys or move line numbers.

use toml::{
    Spanned,
    de::{DeTable, DeValue},
};

use super::diagnostic::Mistake;

pub(super) type Lookup<'a> = &'a dyn Fn(&str) -> Option<String>;

/// An empty variable counts as unset, since that is what a missing secret often looks like.
pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

/// Reads a default from the environment, which a container image can set for a key that files omit.
pub(super) fn default<T>(
    name: &str,
    lookup: Lookup,
    parse: impl FnOnce(&str) -> Result<T, String>,
) -> Result<Option<T>, Mistake> {
    let value = lookup(name).map(|text| parse(&text)).transpose();
    value.map_err(|cause| Mistake::anywhere(format!("{name}: {cause}")))
}

pub(super) fn fill_in(table: &mut DeTable, lookup: Lookup) -> Result<(), Mistake> {
    table.iter_mut().try_for_each(|(_, value)| fill_in_value(value, lookup))
}

pub(super) fn fill_in_value(value: &mut Spanned<DeValue>, lookup: Lookup) -> Result<(), Mistake> {
    let offset = Some(value.span().start);
    match value.get_mut() {
        DeValue::Table(table) => fill_in(table, lookup),
        DeValue::Array(list) => list.iter_mut().try_for_each(|item| fill_in_value(item, lookup)),
        DeValue::String(text) => {
            *text = expand(text, lookup)
                .map_err(|cause| Mistake { offset, ..Mistake::anywhere(cause) })?
                .into();
            Ok(())
        }
        _ => Ok(()),
    }
}

fn expand(mut text: &str, lookup: Lookup) -> Result<String, String> {
    let mut expanded = String::new();
    while let Some((before, after)) = text.split_once("${") {
        expanded += before;
        if before.ends_with('$') {
            expanded.push('{');
            text = after;
            continue;
        }
        let (reference, rest) =
            after.split_once('}').ok_or("`${` is not closed; `$${` stands for itself")?;
        let (name, default) = match reference.split_once(":-") {
            Some((name, default)) => (name.trim(), Some(default)),
            None => (reference.trim(), None),
        };
        expanded += (lookup(name).as_deref().or(default))
            .ok_or_else(|| format!("the environment variable `{name}` is not set"))?;
        text = rest;
    }
    Ok(expanded + text)
}
