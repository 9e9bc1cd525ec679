exports.default = (app) => ({ ...app.get("shop").routes });
