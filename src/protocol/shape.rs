//! One entry of a description's `messages`, compiled for one side.

use super::{
    Condition, Description, DescriptionError, FieldPath, Kind, Template,
    body::Body,
    description::{Interval, MessageDescription},
    header::Encoding,
    layout::Layout,
    path::{Location, Segment, number},
    variant::VariantKey,
};
use crate::message::{Format, Side};

#[derive(Debug, PartialEq)]
pub struct Shape {
    pub variant: VariantKey,
    /// The index of this shape in its variant's `messages`.
    pub position: usize,
    pub kind: Kind,
    pub from: Side,
    pub format: Option<Format>,
    /// The index of its layout in the protocol's layouts.
    pub layout: usize,
    pub when: Condition,
    pub id: Option<FieldPath>,
    pub scope: Option<FieldPath>,
    pub route: Vec<FieldPath>,
    pub echo: Vec<FieldPath>,
    pub attachments: Option<FieldPath>,
    /// The names that stand for other paths.
    pub aliases: Vec<(String, FieldPath)>,
    /// What an [`Address`](super::Address) keeps: the id, and all that a template can name.
    pub address_fields: Vec<FieldPath>,
    pub template: Option<Template>,
    pub every: Option<Interval>,
    pub is_open_ended: bool,
    pub is_answered: bool,
    pub stable: Vec<FieldPath>,
    pub is_replayable: bool,
}

impl Shape {
    pub fn new(
        description: &Description,
        variant: VariantKey,
        position: usize,
        from: Side,
        layouts: &mut Vec<Layout>,
    ) -> Result<Self, DescriptionError> {
        let message = &description.messages[position];
        let mut aliases = description.fields.clone();
        let id = message.id.as_ref().or(description.id.as_ref());
        aliases.extend(id.map(|path| ("id".into(), path.clone())));
        let position_of_layout =
            find_or_add_layout(description, message, from, aliases.get("id"), layouts);
        let layout = &mut layouts[position_of_layout];

        let in_header = |name: &str| layout.header.position(name).map(|_| FieldPath::named(name));
        let field = |name: &str| aliases.get(name).cloned().or_else(|| in_header(name));
        let route = message.route.as_ref().or(description.route.as_ref());
        let error = match &description.error {
            Some(error) if message.kind == Kind::Reply && error.fits_header(layout) => Some(error),
            _ => None,
        };
        let mut shape = Self {
            variant,
            position,
            kind: message.kind,
            from,
            format: message.format.or(description.format).map(Format::from),
            layout: position_of_layout,
            when: message.when.clone().unwrap_or_default(),
            id: field("id"),
            scope: field("scope"),
            route: route.map_or(field("route").into_iter().collect(), |paths| paths.0.clone()),
            echo: description.echo.clone().unwrap_or_default().0,
            attachments: field("attachments"),
            aliases: aliases.into_iter().collect(),
            address_fields: Vec::new(),
            template: message.template.as_ref().or(error).cloned(),
            every: message.every.clone(),
            is_open_ended: message.open_ended,
            is_answered: message.answered.unwrap_or(true),
            stable: message.stable.clone().unwrap_or_default().0,
            is_replayable: message.replayable.unwrap_or(true),
        };
        shape.address_fields = shape.list_address_fields(layout);
        shape.register_keys(layout);
        shape.check(description, layout)?;
        Ok(shape)
    }

    /// Where a path leads once aliases are followed, and the mask to apply.
    pub fn resolve<'a>(&'a self, path: &'a FieldPath) -> (&'a Location, Option<u64>) {
        let Location::Named(name) = &path.location else { return (&path.location, path.mask) };
        match self.aliases.iter().find(|(alias, _)| alias == name) {
            Some((_, target)) => (&target.location, path.mask.or(target.mask)),
            None => (&path.location, path.mask),
        }
    }

    pub fn can_have(&self, path: &FieldPath, layout: &Layout) -> bool {
        match self.resolve(path).0 {
            Location::Named(name) => layout.header.position(name).is_some(),
            Location::Body(_) | Location::KeyName => layout.body != Body::Bytes,
        }
    }

    /// Whether only a message that has an id can fit this shape.
    pub fn needs_id(&self) -> bool {
        matches!(self.kind, Kind::Request | Kind::Reply | Kind::StreamItem)
    }

    /// The fields that tie an answer to what it answers.
    pub fn addressing(&self) -> impl Iterator<Item = &FieldPath> {
        self.id.iter().chain(&self.scope).chain(&self.echo)
    }

    fn list_address_fields(&self, layout: &Layout) -> Vec<FieldPath> {
        let aliases = self.aliases.iter().map(|(name, _)| name);
        let fields = layout.header.0.iter().map(|field| &field.name);
        let names = aliases.chain(fields).filter(|name| !["", "length"].contains(&name.as_str()));
        names.map(|name| FieldPath::named(name)).chain(self.echo.iter().cloned()).collect()
    }

    /// The path from the top of the description to one of this shape's keys, for an error message.
    pub fn key(&self, name: &str) -> Vec<String> {
        vec!["messages".into(), self.position.to_string(), name.into()]
    }

    fn check(&self, description: &Description, layout: &Layout) -> Result<(), DescriptionError> {
        let message = &description.messages[self.position];
        let fault =
            |key: &str, cause: &str| Err(DescriptionError::from(cause).under(self.key(key)));
        let own_or_shared =
            |is_own, key: &str| if is_own { self.key(key) } else { vec![key.into()] };
        let mut paths: Vec<_> = self.when.paths().map(|path| (path, self.key("when"))).collect();
        if self.needs_id() {
            let key = own_or_shared(message.id.is_some(), "id");
            paths.extend(self.id.as_ref().map(|path| (path, key)));
        }
        if self.kind == Kind::Request {
            let key = own_or_shared(message.route.is_some(), "route");
            paths.extend(self.route.iter().map(|path| (path, key.clone())));
        }
        for (path, key) in paths {
            if !self.can_have(path, layout) {
                return Err(path.unknown().under(key));
            }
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
        if layout.header.0.iter().filter(|field| field.encoding == Encoding::Rest).count() > 1 {
            return fault("header", "a header has at most one `rest`");
        }
        if !layout.fits_spans() {
            return fault("kind", "at most 16 header fields and top-level keys can be read");
        }
        Ok(())
    }

    /// Tells the layout which top-level keys this shape looks at, so that its one pass notes them.
    fn register_keys(&self, layout: &mut Layout) {
        if layout.body == Body::Bytes {
            return;
        }
        for path in self.when.paths().chain(self.addressing()).chain(&self.route) {
            match self.resolve(path).0 {
                Location::Body(path) if !layout.keys.contains(&path[0]) => {
                    layout.keys.push(path[0].clone())
                }
                Location::KeyName => layout.wants_key_name = true,
                Location::Body(_) | Location::Named(_) => {}
            }
        }
    }
}

/// Returns the index of the message's layout, and adds the layout if it is new.
fn find_or_add_layout(
    description: &Description,
    message: &MessageDescription,
    from: Side,
    id: Option<&FieldPath>,
    layouts: &mut Vec<Layout>,
) -> usize {
    let mut header = description.header(from);
    header.0.extend(message.header.clone().unwrap_or_default().0);
    // The description's setting is about how the server reads, so it covers only the client's keys.
    let is_caseless_by_default = from == Side::Client && description.ignore_key_case == Some(true);
    let is_caseless = message.ignore_key_case.unwrap_or(is_caseless_by_default);
    let body = match message.body.or(description.body).unwrap_or_default() {
        Body::Json if is_caseless => Body::CaselessJson,
        body => body,
    };
    let id_key: Option<Segment> = id.and_then(|id| match &id.location {
        Location::Body(path) => path.first().cloned(),
        Location::Named(_) | Location::KeyName => None,
    });
    let trailer = description.delimiter.as_ref().map_or(0, String::len);
    let same = |old: &Layout| {
        old.header == header && old.body == body && old.trailer == trailer && old.id_key == id_key
    };
    layouts.iter().position(same).unwrap_or_else(|| {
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
