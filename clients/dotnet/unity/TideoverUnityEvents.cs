using UnityEngine;

/// <summary>Passes Unity's events to the edge, and the edge's log to Unity's.</summary>
[AddComponentMenu("")]
sealed class TideoverUnityEvents : MonoBehaviour
{
    NetworkReachability network;
    float nextPoll;

    [RuntimeInitializeOnLoadMethod(RuntimeInitializeLoadType.BeforeSceneLoad)]
    static void Install() => DontDestroyOnLoad(new GameObject("Tideover", typeof(TideoverUnityEvents)));

    void OnApplicationPause(bool isPaused)
    {
        if (isPaused) Tideover.Pause(); else Tideover.Resume();
    }

    // This comes after every OnApplicationQuit, in which a game sends its last words.
    void OnDestroy() => Tideover.Shutdown();

    void Update()
    {
        if (Time.unscaledTime < nextPoll) return;
        nextPoll = Time.unscaledTime + 0.5f;
        if (network != Application.internetReachability) Tideover.NetworkChanged();
        network = Application.internetReachability;
        for (string line; (line = Tideover.ReadLog()) != null;) Debug.Log("tideover: " + line);
    }
}
