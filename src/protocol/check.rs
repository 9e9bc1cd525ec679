//! Refuses fields, conditions and templates that could never work with a protocol.

use super::{
    Condition, Description, DescriptionError, FieldPath, Kind, Protocol, Template, shape::Shape,
};
use crate::message::Side;

impl Protocol {
    /// A path such as `/params/key`, or a field that the description names.
    pub fn field(&self, text: &str) -> Result<FieldPath, DescriptionError> {
        let path = text.parse()?;
        self.check_path(&path)?;
        Ok(path)
    }

    pub fn condition(&self, table: &toml::Table) -> Result<Condition, DescriptionError> {
        let condition = Condition::try_from(table.clone())?;
        condition.paths().try_for_each(|path| self.check_path(path))?;
        Ok(condition)
    }

    /// The template, if an error can be written from it.
    pub fn error_template(&self, template: &Template) -> Result<Template, DescriptionError> {
        let mut fault = None;
        for reply in self.shapes(Side::Server, Kind::Reply) {
            match self.check_template(template, reply) {
                Ok(()) => return Ok(template.clone()),
                Err(error) => fault = fault.or(Some(error)),
            }
        }
        Err(fault.unwrap_or_else(|| "this protocol has no replies to write an error in".into()))
    }

    fn check_path(&self, path: &FieldPath) -> Result<(), DescriptionError> {
        if self.shapes.iter().any(|shape| shape.can_have(path, &self.layouts[shape.layout])) {
            return Ok(());
        }
        Err(path.unknown())
    }

    pub(super) fn check(&self, description: &Description) -> Result<(), DescriptionError> {
        self.check_templates(description)?;
        if self.has_requests() && self.shapes(Side::Server, Kind::Reply).next().is_none() {
            return Err("`messages` has a `request`, but has no `reply` from the server".into());
        }
        if description
            .retry_code
            .is_some_and(|code| !matches!(code, 1000 | 1001 | 1011..=1013 | 3000..=4999))
        {
            let cause = "expected 1000, 1001, 1011 to 1013, or 3000 to 4999";
            return Err(DescriptionError::from(cause).under(["retry_code".into()]));
        }
        let describes = description.header.is_some() || description.body.is_some();
        if self.is_opaque() && (describes || self.is_framed()) {
            return Err("a description needs `messages`, or a `preset` that has them".into());
        }
        let echoes = description.echo.iter().flat_map(|paths| &paths.0);
        let echoes = echoes.map(|path| (path, vec!["echo".into()]));
        let fields = description
            .fields
            .iter()
            .map(|(name, path)| (path, vec!["fields".into(), name.clone()]));
        echoes
            .chain(fields)
            .try_for_each(|(path, key)| self.check_path(path).map_err(|error| error.under(key)))
    }

    fn check_templates(&self, description: &Description) -> Result<(), DescriptionError> {
        // A reply shape whose header lacks a field of the error goes without. One must have them all.
        if let Some(error) = &description.error
            && self.shapes(Side::Server, Kind::Reply).next().is_some()
        {
            self.error_template(error).map_err(|fault| fault.under(["error".into()]))?;
        }
        self.shapes.iter().try_for_each(|shape| {
            let Some(template) = &shape.template else { return Ok(()) };
            let is_own = description.messages[shape.position].template.is_some();
            let key = if is_own { shape.key("template") } else { vec!["error".into()] };
            self.check_template(template, shape).map_err(|error| error.under(key))
        })
    }

    fn check_template(&self, template: &Template, shape: &Shape) -> Result<(), DescriptionError> {
        let is_field = |name: &str| self.check_path(&FieldPath::named(name)).is_ok();
        template.check(&self.layouts[shape.layout], is_field)?;
        if self.engine_io && shape.kind == Kind::Reply && !template.is_list() {
            return Err("a Socket.IO client hangs up on an ack that is not a list of arguments: \
                        put the template in square brackets"
                .into());
        }
        Ok(())
    }
}
