//! One entry of a description's `messages`, compiled for one side.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{
    Condition, Description, DescriptionError, FieldPath, Kind, OnRestart, Template,
    body::Body,
    description::MessageDescription,
    layout::Layout,
    path::{Place, Segment, number},
};
use crate::message::{Format, Side};

#[derive(Debug, PartialEq)]
pub struct Shape {
    /// Its place in the description's `messages`.
    pub position: usize,
    pub kind: Kind,
    pub from: Side,
    pub format: Option<Format>,
    /// Its place in the protocol's layouts.
    pub layout: usize,
    pub when: Condition,
    /// What the server's handshake must have met for this shape to apply.
    pub handshake: Option<Condition>,
    pub id: Option<FieldPath>,
    pub scope: Option<FieldPath>,
    pub route: Vec<FieldPath>,
    pub echo: Vec<FieldPath>,
    pub attachments: Option<FieldPath>,
    /// The names that stand for other paths.
    pub aliases: Vec<(String, FieldPath)>,
    /// What an [`Address`](super::Address) keeps: the id, and all that a template can name.
    pub kept: Vec<FieldPath>,
    pub template: Option<Template>,
    pub every: Option<Interval>,
    pub is_open_ended: bool,
    pub is_answered: bool,
    pub stable: Vec<FieldPath>,
    pub is_replayable: bool,
    pub on_restart: Option<OnRestart>,
}

#[derive(Clone, Debug, PartialEq, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
#[schemars(with = "String", !try_from)]
pub enum Interval {
    Fixed(Duration),
    /// So many `unit`s, as the server's handshake says.
    Announced {
        field: FieldPath,
        unit: Duration,
    },
}

impl Shape {
    pub fn new(
        description: &Description,
        position: usize,
        from: Side,
        layouts: &mut Vec<Layout>,
    ) -> Result<Self, DescriptionError> {
        let message = &description.messages[position];
        let mut aliases = description.fields.clone();
        let id = message.id.as_ref().or(description.id.as_ref());
        aliases.extend(id.map(|path| ("id".into(), path.clone())));
        let position_of_layout =
            share_layout(description, message, from, aliases.get("id"), layouts);
        let layout = &mut layouts[position_of_layout];

        let in_header = |name: &str| layout.header.position(name).map(|_| FieldPath::named(name));
        let field = |name: &str| aliases.get(name).cloned().or_else(|| in_header(name));
        let route = message.route.as_ref().or(description.route.as_ref());
        let error = description.error.as_ref();
        let error = error.filter(|error| message.kind == Kind::Reply && error.suits(layout));
        let mut shape = Self {
            position,
            kind: message.kind,
            from,
            format: message.format.or(description.format).map(Format::from),
            layout: position_of_layout,
            when: message.when.clone().unwrap_or_default(),
            handshake: message.handshake.clone(),
            id: field("id"),
            scope: field("scope"),
            route: route.map_or(field("route").into_iter().collect(), |paths| paths.0.clone()),
            echo: description.echo.clone().unwrap_or_default().0,
            attachments: field("attachments"),
            aliases: aliases.into_iter().collect(),
            kept: Vec::new(),
            template: message.template.as_ref().or(error).cloned(),
            every: message.every.clone(),
            is_open_ended: message.open_ended,
            is_answered: message.answered.unwrap_or(true),
            stable: message.stable.clone().unwrap_or_default().0,
            is_replayable: message.replayable.unwrap_or(true),
            on_restart: message.on_restart,
        };
        shape.kept = shape.fields_to_keep(layout);
        shape.ask_for_keys(layout);
        shape.check(description, layout)?;
        Ok(shape)
    }

    /// Where a path leads once aliases are followed, and the mask to apply.
    pub fn resolve<'a>(&'a self, path: &'a FieldPath) -> (&'a Place, Option<u64>) {
        let Place::Named(name) = &path.place else { return (&path.place, path.mask) };
        match self.aliases.iter().find(|(alias, _)| alias == name) {
            Some((_, target)) => (&target.place, path.mask.or(target.mask)),
            None => (&path.place, path.mask),
        }
    }

    pub fn can_have(&self, path: &FieldPath, layout: &Layout) -> bool {
        match self.resolve(path).0 {
            Place::Named(name) => layout.header.position(name).is_some(),
            Place::Body(_) | Place::KeyName => layout.body != Body::Bytes,
        }
    }

    /// Whether a message of this shape is nothing without an id.
    pub fn needs_id(&self) -> bool {
        matches!(self.kind, Kind::Request | Kind::Reply | Kind::StreamItem)
    }

    /// The fields that tie an answer to what it answers.
    pub fn addressing(&self) -> impl Iterator<Item = &FieldPath> {
        self.id.iter().chain(&self.scope).chain(&self.echo)
    }

    fn fields_to_keep(&self, layout: &Layout) -> Vec<FieldPath> {
        let aliases = self.aliases.iter().map(|(name, _)| name);
        let steps = layout.header.0.iter().map(|step| &step.name);
        let names = aliases.chain(steps).filter(|name| !["", "length"].contains(&name.as_str()));
        names.map(|name| FieldPath::named(name)).chain(self.echo.iter().cloned()).collect()
    }

    /// The way from the description to one of this shape's keys.
    pub fn key(&self, name: &str) -> Vec<String> {
        vec!["messages".into(), self.position.to_string(), name.into()]
    }

    fn check(&self, description: &Description, layout: &Layout) -> Result<(), DescriptionError> {
        let message = &description.messages[self.position];
        let fault =
            |key: &str, cause: &str| Err(DescriptionError::from(cause).under(self.key(key)));
        let own_or_shared =
            |is_own, key: &str| if is_own { self.key(key) } else { vec![key.into()] };
        let when = self.when.paths().map(|path| (path, self.key("when")));
        let id = self.id.iter().filter(|_| self.needs_id());
        let id = id.map(|path| (path, own_or_shared(message.id.is_some(), "id")));
        let route = self.route.iter().filter(|_| self.kind == Kind::Request);
        let route = route.map(|path| (path, own_or_shared(message.route.is_some(), "route")));
        if let Some((path, key)) =
            when.chain(id).chain(route).find(|(path, _)| !self.can_have(path, layout))
        {
            return Err(path.unknown().under(key));
        }
        if self.needs_id() && self.id.is_none() && description.replies.is_empty() {
            return fault(
                "kind",
                "replies cannot be matched: give an `id`, or a table of `replies`",
            );
        }
        if message.header.as_ref().is_some_and(|header| header.position("length").is_some()) {
            return fault("header", "`length` belongs in the header that all messages share");
        }
        let keys_of_one_kind = [
            ("every", message.every.is_some(), Kind::Heartbeat),
            ("open_ended", message.open_ended, Kind::Request),
            ("answered", message.answered.is_some(), Kind::Handshake),
            ("stable", message.stable.is_some(), Kind::Handshake),
            ("replayable", message.replayable.is_some(), Kind::Handshake),
        ];
        for (key, is_set, kind) in keys_of_one_kind {
            if is_set && self.kind != kind {
                return fault(key, &format!("only a {} takes `{key}`", kind.label()));
            }
        }
        if !layout.fits_spans() {
            return fault("kind", "at most 16 header fields and top-level keys can be read");
        }
        Ok(())
    }

    /// Has the layout note, in its one pass, the top-level keys that this shape will look at.
    fn ask_for_keys(&self, layout: &mut Layout) {
        if layout.body == Body::Bytes {
            return;
        }
        for path in self.when.paths().chain(self.addressing()).chain(&self.route) {
            match self.resolve(path).0 {
                Place::Body(path) if !layout.keys.contains(&path[0]) => {
                    layout.keys.push(path[0].clone())
                }
                Place::KeyName => layout.wants_key_name = true,
                Place::Body(_) | Place::Named(_) => {}
            }
        }
    }
}

/// The position of the message's layout, which is added if it is new.
fn share_layout(
    description: &Description,
    message: &MessageDescription,
    from: Side,
    id: Option<&FieldPath>,
    layouts: &mut Vec<Layout>,
) -> usize {
    let mut header = description.header(from);
    header.0.extend(message.header.clone().unwrap_or_default().0);
    let for_this_side = description.ignore_key_case.filter(|_| from == Side::Client);
    let is_caseless = message.ignore_key_case.or(for_this_side) == Some(true);
    let body = match message.body.or(description.body).unwrap_or_default() {
        Body::Json if is_caseless => Body::CaselessJson,
        body => body,
    };
    let id_key: Option<Segment> = id.and_then(|id| match &id.place {
        Place::Body(path) => path.first().cloned(),
        Place::Named(_) | Place::KeyName => None,
    });
    let same = |old: &Layout| old.header == header && old.body == body && old.id_key == id_key;
    layouts.iter().position(same).unwrap_or_else(|| {
        let trailer = description.delimiter.as_ref().map_or(0, String::len);
        let mut named_numbers: Vec<_> =
            description.names.keys().filter_map(|key| number(key)).collect();
        named_numbers.sort_unstable();
        layouts.push(Layout {
            named_numbers,
            header,
            body,
            trailer,
            keys: Vec::new(),
            wants_key_name: false,
            id_key,
        });
        layouts.len() - 1
    })
}

impl TryFrom<String> for Interval {
    type Error = DescriptionError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let announced = || {
            let (field, unit) = text.trim().rsplit_once(' ')?;
            let unit = humantime::parse_duration(&format!("1{unit}")).ok()?;
            Some(Self::Announced { field: field.parse().ok()?, unit })
        };
        let fixed = humantime::parse_duration(&text).ok().filter(|every| !every.is_zero());
        fixed.map(Self::Fixed).or_else(announced).ok_or_else(|| {
            "expected a time such as \"25s\", or a field and its unit, as in \"/interval ms\""
                .into()
        })
    }
}
