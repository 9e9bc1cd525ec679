// Declares what the package uses of Unity, so that a compiler can check it where Unity cannot run.

namespace UnityEngine
{
    public enum NetworkReachability { NotReachable }
    public enum RuntimeInitializeLoadType { BeforeSceneLoad }
    public class Object { public static void DontDestroyOnLoad(Object target) { } }
    public class MonoBehaviour : Object { }
    public class GameObject : Object { public GameObject(string name, params System.Type[] components) { } }
    public class AddComponentMenu : System.Attribute { public AddComponentMenu(string name) { } }
    public class RuntimeInitializeOnLoadMethodAttribute : System.Attribute
    {
        public RuntimeInitializeOnLoadMethodAttribute(RuntimeInitializeLoadType when) { }
    }
    public static class Application { public static NetworkReachability internetReachability { get; } }
    public static class Debug { public static void Log(object message) { } }
    public static class Time { public static float unscaledTime { get; } }
}
