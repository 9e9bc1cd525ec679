//! Refuses fields, conditions and templates that could never work with a protocol.

use super::{Description, DescriptionError, FieldPath, Kind, Protocol, Template, shape::Shape};
use crate::message::Side;

/// Checks a protocol against the description that it was compiled from.
pub fn description(protocol: &Protocol, description: &Description) -> Result<(), DescriptionError> {
    templates(protocol, description)?;
    if protocol.has_requests() && !has_replies(protocol) {
        return Err("`messages` has a `request`, but has no `reply` from the server".into());
    }
    if let Some(code) = description.retry_code
        && !matches!(code, 1000 | 1001 | 1011..=1013 | 3000..=4999)
    {
        let cause = "expected 1000, 1001, 1011 to 1013, or 3000 to 4999";
        return Err(DescriptionError::from(cause).under(["retry_code".into()]));
    }
    let has_layout = description.header.is_some() || description.body.is_some();
    if protocol.is_opaque() && (has_layout || protocol.is_framed()) {
        return Err("a description needs `messages`, or a `preset` that has them".into());
    }
    for path in description.echo.iter().flat_map(|paths| &paths.0) {
        field(protocol, path).map_err(|error| error.under(["echo".into()]))?;
    }
    for (name, path) in &description.fields {
        field(protocol, path).map_err(|error| error.under(["fields".into(), name.clone()]))?;
    }
    Ok(())
}

/// Checks that a message of some shape can have this field.
pub fn field(protocol: &Protocol, path: &FieldPath) -> Result<(), DescriptionError> {
    if protocol.shapes.iter().any(|shape| shape.can_have(path, &protocol.layouts[shape.layout])) {
        return Ok(());
    }
    Err(path.unknown())
}

/// Checks that an error can be written from the template, in at least one shape of reply.
pub fn error_template(protocol: &Protocol, error: &Template) -> Result<(), DescriptionError> {
    let mut first_fault = None;
    for reply in protocol.shapes(Side::Server, Kind::Reply) {
        match template(protocol, error, reply) {
            Ok(()) => return Ok(()),
            Err(fault) => first_fault = first_fault.or(Some(fault)),
        }
    }
    Err(first_fault.unwrap_or_else(|| "this protocol has no replies to write an error in".into()))
}

fn has_replies(protocol: &Protocol) -> bool {
    protocol.shapes(Side::Server, Kind::Reply).next().is_some()
}

fn templates(protocol: &Protocol, description: &Description) -> Result<(), DescriptionError> {
    // A reply shape whose header lacks a field of the error has no template, so the loop skips it.
    if let Some(error) = &description.error
        && has_replies(protocol)
    {
        error_template(protocol, error).map_err(|fault| fault.under(["error".into()]))?;
    }
    for shape in &protocol.shapes {
        let Some(text) = &shape.template else { continue };
        let is_own = description.messages[shape.position].template.is_some();
        let key = if is_own { shape.key("template") } else { vec!["error".into()] };
        template(protocol, text, shape).map_err(|error| error.under(key))?;
    }
    Ok(())
}

fn template(
    protocol: &Protocol,
    template: &Template,
    shape: &Shape,
) -> Result<(), DescriptionError> {
    let is_field = |name: &str| field(protocol, &FieldPath::named(name)).is_ok();
    template.check(&protocol.layouts[shape.layout], is_field)?;
    if protocol.engine_io && shape.kind == Kind::Reply && !template.is_list() {
        return Err("a Socket.IO client hangs up on an ack that is not a list of arguments: \
                    put the template in square brackets"
            .into());
    }
    Ok(())
}
