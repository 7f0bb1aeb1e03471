//! The head of the log, which the token keeps so that the log cannot be cut.

use anyhow::{Result, bail};
use cryptoki::object::{Attribute, AttributeType, ObjectClass, ObjectHandle};
use cryptoki::session::Session;

use super::Token;
use super::failure::{Failure, unless_refused};
use super::keys::{attribute, make_secret, stored};
use crate::Head;

const LABEL: &str = "nestedsgx-keyd head";

/// The kinds of object that can hold a head. The first that the token takes is used.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
enum Form {
    #[default]
    PrivateData,
    /// A YubiHSM 2 calls no data object private, though it shows none without a login.
    Data,
    /// AWS CloudHSM and NSS store no data objects. The head is the ID of a key that is never used.
    KeyId,
}

/// The head that the token holds, and what its successor replaces.
pub(crate) struct Anchor {
    pub head: Option<Head>,
    /// The head in each of the token's objects. Handles would not outlast a login.
    stored: Vec<Option<Head>>,
    form: Form,
}

/// Finds the objects that only the PIN can have made.
fn search(session: &Session) -> Result<Vec<ObjectHandle>, Failure> {
    let template = [
        Attribute::Token(true),
        Attribute::Private(true),
        Attribute::Label(LABEL.into()),
    ];
    session.find_objects(&template).map_err(Failure)
}

/// The head in an object, unless a crash has left only half of that.
fn read(session: &Session, object: ObjectHandle) -> Result<Option<Head>, Failure> {
    let name = match attribute(session, object, AttributeType::Class)? {
        Some(Attribute::Class(ObjectClass::SECRET_KEY)) => AttributeType::Id,
        _ => AttributeType::Value,
    };
    Ok(match attribute(session, object, name)? {
        Some(Attribute::Id(bytes) | Attribute::Value(bytes)) => Head::from_bytes(&bytes),
        _ => None,
    })
}

fn list(session: &Session) -> Result<Vec<(ObjectHandle, Option<Head>)>, Failure> {
    let with_head = |object| Ok((object, read(session, object)?));
    search(session)?.into_iter().map(with_head).collect()
}

/// Stores `head` in `form` or a later one, and leaves in `form` the one that the token took.
fn create(session: &Session, head: &Head, form: &mut Form) -> Result<ObjectHandle, Failure> {
    let mut data = stored(ObjectClass::DATA, LABEL);
    data.push(Attribute::Value(head.to_bytes()));
    if *form == Form::PrivateData {
        let private = [&data[..], &[Attribute::Private(true)]].concat();
        if let Some(object) = unless_refused(session.create_object(&private))? {
            return Ok(object);
        }
    }
    if *form <= Form::Data {
        if let Some(object) = unless_refused(session.create_object(&data))? {
            // Where a search tells it from a private one, it can be replaced without the PIN.
            if search(session)?.contains(&object) {
                *form = Form::Data;
                return Ok(object);
            }
            session.destroy_object(object).map_err(Failure)?;
        }
    }
    let key = make_secret(session, LABEL, &[Attribute::Id(head.to_bytes())])?;
    *form = Form::KeyId;
    Ok(key)
}

impl Token {
    /// Reads the latest head. A crash can leave the one before it too, or half an object.
    pub(crate) fn anchor(&self) -> Result<Anchor> {
        let has_head = |objects: &Vec<(_, Option<Head>)>| objects.iter().any(|it| it.1.is_some());
        let objects = self.run(|session, _| {
            // A running service may replace an object between two of our calls.
            let found = (0..10).find_map(|_| list(session).ok().filter(has_head));
            Ok(found.map_or_else(|| list(session), Ok)?)
        })?;
        let stored: Vec<_> = objects.into_iter().map(|(_, head)| head).collect();
        Ok(Anchor {
            head: stored.iter().flatten().max().cloned(),
            stored,
            form: Form::default(),
        })
    }

    /// Makes `head` the token's head.
    ///
    /// Many tokens cannot change an object's value, and none promises to do so whole. So the new
    /// head is made before the old is destroyed. Of two services that do this at once, with copies
    /// of one log, at least one sees the other's.
    pub(crate) fn advance(&self, anchor: &mut Anchor, head: &Head) -> Result<()> {
        let mut attempts = 0;
        self.run(|session, _| {
            // A call may have taken effect although its session was lost.
            attempts += 1;
            let is_retry = attempts > 1;
            let earlier = if is_retry { list(session)? } else { Vec::new() };
            let new = match earlier.iter().find(|(_, its)| its.as_ref() == Some(head)) {
                Some((object, _)) => *object,
                None => create(session, head, &mut anchor.form)?,
            };
            let mut old = search(session)?;
            old.retain(|&object| object != new);
            let mut is_ours = is_retry || old.len() == anchor.stored.len();
            for &object in &old {
                is_ours &= anchor.stored.contains(&read(session, object)?);
            }
            if !is_ours {
                session.destroy_object(new).map_err(Failure)?;
                bail!("another service is using this token");
            }
            for object in old {
                session.destroy_object(object).map_err(Failure)?;
            }
            Ok(())
        })?;
        anchor.head = Some(head.clone());
        anchor.stored = vec![anchor.head.clone()];
        Ok(())
    }
}
